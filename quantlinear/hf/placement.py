"""Put empty packed layers into a model that is about to load a packed checkpoint, and mend its ties."""

from collections.abc import Mapping
from typing import Any

from accelerate.utils import has_offloaded_params
from transformers import PreTrainedModel

from quantlinear.formats.checkpoint import PackedLayer
from quantlinear.layer import QuantLinear
from quantlinear.renaming import renamed
from quantlinear.selection import dense_weight, is_dense_linear, replace_layers


def place_layers(model: PreTrainedModel, layers: Mapping[str, PackedLayer], native: bool) -> set[str]:
    """Returns the keys that the checkpoint may hold although the model has no place for them."""
    linears = {f"{name}.qweight": module for name, module in model.named_modules() if is_dense_linear(module)}
    places = renamed(model, (f"{source}.qweight" for source in layers), linears, native)
    spare, replacements = set(), {}
    for (source, layer), (key, rearranged) in zip(layers.items(), places, strict=False):
        format = layer.format
        if rearranged or key not in linears:
            raise ValueError(
                f"{source}: cannot place this quantized layer, as {type(model).__name__} has no linear layer "
                "of that name. Either config.json describes another model, or transformers keeps the weight "
                "in another form, as it does embeddings and stacked experts"
            )
        name, linear = key.removesuffix(".qweight"), linears[key]
        weight = dense_weight(linear)
        if weight.shape != (format.out_features, format.in_features):
            raise ValueError(
                f"{source}: the checkpoint maps {format.in_features} to {format.out_features} features, but "
                f"config.json asks for {weight.shape[1]} to {weight.shape[0]}"
            )
        bias = linear._parameters.get("bias") is not None or (layer.has_bias and not layer.zero_bias)
        shape = format.in_features, format.out_features
        replacements[linear] = QuantLinear(*shape, bias, format, "meta", weight.dtype)
        if not bias:
            spare.add(f"{name}.bias")
        if layer.native:
            spare.add(f"{name}.weight")  # the empty one that stops plain transformers
        untie(model, f"{name}.weight")
    replace_layers(model, replacements)
    return spare


def untie(model: PreTrainedModel, key: str) -> None:
    """A packed head has a weight of its own, whatever the config says."""
    tied = model.all_tied_weights_keys
    for target in [target for target, source in tied.items() if key in (target, source)]:
        del tied[target]
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def offload_tied(model: PreTrainedModel) -> None:
    """transformers tells accelerate where a tied weight lies on disk only if it opened the files itself."""
    for target, source in model.all_tied_weights_keys.items():
        module: Any = model.get_submodule(target.rpartition(".")[0])
        if has_offloaded_params(module):
            index = module._hf_hook.weights_map.dataset.index
            if source in index:
                index.setdefault(target, index[source])

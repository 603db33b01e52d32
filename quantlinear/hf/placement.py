"""Put empty packed layers into a model that is about to load a packed checkpoint."""

from collections.abc import Mapping
from typing import Any

from accelerate.utils import has_offloaded_params
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from quantlinear.formats.checkpoint import PackedLayer
from quantlinear.layer import QuantLinear
from quantlinear.selection import dense_weight, is_dense_linear, replace_layers


def place_layers(model: PreTrainedModel, layers: Mapping[str, PackedLayer], rename: bool) -> set[str]:
    """Returns the keys that the checkpoint may hold although the model has no place for them.

    With `rename`, names are the checkpoint's, and take the route that transformers gives its tensors.
    """
    linears = {f"{name}.qweight": module for name, module in model.named_modules() if is_dense_linear(module)}
    conversions = get_model_conversion_mapping(model) if rename and layers else []
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    spare, replacements = set(), {}
    for source, (format, has_bias, zero_bias, native) in layers.items():
        own = f"{source}.qweight"
        key, converted = rename_source_key(own, renamings, converters, model.base_model_prefix, linears)
        if key not in linears and own in linears:
            key, converted = own, None
        if converted is not None or key not in linears:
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
        bias = linear._parameters.get("bias") is not None or (has_bias and not zero_bias)
        shape = format.in_features, format.out_features
        replacements[linear] = QuantLinear(*shape, bias, format, "meta", weight.dtype)
        if not bias:
            spare.add(f"{name}.bias")
        if native:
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

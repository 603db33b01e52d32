"""Cut a saved adapter down to one rank's part as PEFT loads it. PEFT has sized it by the rank's layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantlinear.lazy_weight import LazyWeight
from quantlinear.parallel import refuse_if_sharded
from quantlinear.parallel.shares import INPUTS, OUTPUTS, Share
from quantlinear.weight.packed import TENSOR_NAMES


def cut_adapter(
    shares: Mapping[str, Share], rank: int, model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """A pre-hook of `load_state_dict`."""
    for key, tensor in state.items():
        path = key.removeprefix(prefix).split(".")
        for length in range(1, len(path)):
            if (name := ".".join(path[:length])) in shares:
                _check_variants(name, model.get_submodule(name), shares[name])
                state[key] = _cut(name, path[length:], tensor, shares[name], rank)


def withhold_adapter(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """A post-hook of `state_dict`, from which PEFT would save one rank's part as if it were the adapter.

    PEFT also asks for the keys when it loads one, so only the values are refused.
    """

    def refuse() -> Any:
        refuse_if_sharded(model, "save the adapter of")

    for key, tensor in state.items():
        if key.startswith(prefix) and ".lora_" in key and not isinstance(tensor, nn.Parameter):
            state[key] = LazyWeight(refuse, tensor.shape, tensor.dtype, tensor.device)


def _check_variants(name: str, module: nn.Module, share: Share) -> None:
    for variant in getattr(module, "lora_variant", {}).values():
        kind = type(variant).__name__
        if kind.startswith("Dora") and share.axis == INPUTS:
            raise ValueError(
                f"DoRA needs whole rows, and tensor parallelism divides those of {name}: "
                "merge the adapter first, with `quantlinear export --format dense`"
            )
        if kind not in ("DoraLinearVariant", "ALoraLinearVariant"):
            raise ValueError(f"{name} has a {kind}, which cannot be divided among ranks")


def _cut(name: str, path: list[str], tensor: Tensor, share: Share, rank: int) -> Tensor:
    if path[-1] in (*TENSOR_NAMES, "record") or path[0] == "lora_embedding_A":
        return tensor
    factor = {"lora_A": INPUTS, "lora_B": OUTPUTS, "lora_magnitude_vector": OUTPUTS}.get(path[0])
    of_base = len(path) == 1 or path[0] in ("base_layer", "modules_to_save", "original_module")
    if path[0] == "lora_embedding_B":
        axis = 0
    elif path[-1] not in ("weight", "bias") or (factor is None and not of_base):
        raise ValueError(f"the adapter's {name}.{'.'.join(path)} cannot be divided among ranks")
    elif path[-1] == "bias" and share.axis == INPUTS:
        return bias_once(tensor, rank)
    elif factor not in (None, share.axis):
        return tensor
    else:
        axis = share.axis

    (start, stop), whole = share.spans[rank], share.spans[-1][1]
    if tensor.dim() > axis and tensor.shape[axis] == whole:
        return tensor.narrow(axis, start, stop - start)
    if of_base:  # from this rank's own state dict, or else `load_state_dict` refuses its shape
        return tensor
    raise ValueError(
        f"the adapter's {name}.{'.'.join(path)} has shape {list(tensor.shape)}, "
        f"but the whole layer has {whole} features"
    )


def bias_once(bias: Tensor, rank: int) -> Tensor:
    """For a layer whose results are summed."""
    return torch.zeros_like(bias) if rank else bias

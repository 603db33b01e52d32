"""Tensor parallelism for inference. Each rank holds ordinary layers of a smaller size.

So fusion, adapters and the kernels work on a rank as they do in one process. `shares` divides the layers as
the model's own `tp_plan` says, `loading` reads one rank's part, and `exchange` joins the parts' results.
"""

from torch import nn

MARK = "_tensor_parallel"


def is_sharded(model: object) -> bool:
    return isinstance(model, nn.Module) and any(MARK in vars(module) for module in model.modules())


def refuse_if_sharded(model: object, action: str) -> None:
    if is_sharded(model):
        raise ValueError(
            f"cannot {action} a tensor-parallel model, of which each rank holds a part: "
            "load it without tp_plan"
        )

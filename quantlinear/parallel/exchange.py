"""The hooks that join the ranks' results with torch's collectives."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F

from quantlinear.parallel.shares import Share, Spans


class Exchanges:
    """Keeps each layer's hooks on whatever module stands in the layer's place.

    PEFT wraps and unwraps layers without telling anyone, and an adapter's part belongs inside the sum.
    """

    def __init__(self, model: Any, shares: Mapping[str, Share], rank: int) -> None:
        self._places: list[tuple[nn.Module, str, Share]] = []
        for name, share in shares.items():
            if share.gather_output or share.sum_output:
                parent, _, child = name.rpartition(".")
                self._places.append((model.get_submodule(parent), child, share))
        self._hooked: list[Any] = [None] * len(self._places)
        self._rank = rank
        self.follow()
        # PEFT calls the outermost forward directly, past its hooks, so the first block looks as well.
        inner = (parent for parent, _, _ in self._places if parent not in (model, model.base_model))
        for module in {model.base_model, next(inner, model)}:
            module.register_forward_pre_hook(self.follow)

    def follow(self, *_: Any) -> None:
        for index, (parent, child, share) in enumerate(self._places):
            module: Any = parent._modules[child]
            if module is self._hooked[index]:
                continue
            for inner in module.modules():  # the layer itself, and any copy that PEFT has made of it
                for hooks in (inner._forward_pre_hooks, inner._forward_hooks):
                    for key in [key for key, hook in hooks.items() if isinstance(hook, _Hook)]:
                        del hooks[key]
            if share.gather_input or share.split_input:
                module.register_forward_pre_hook(_Before(share, self._rank))
            module.register_forward_hook(_After(share, self._rank), prepend=True)
            self._hooked[index] = module


class _Hook:
    def __init__(self, share: Share, rank: int) -> None:
        self.share, self.rank = share, rank


class _Before(_Hook):
    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.share.gather_input:
            return _guarded(_gathered(args[0].detach(), self.share.gather_input), args[0]), *args[1:]
        start, stop = self.share.spans[self.rank]
        return args[0][..., start:stop], *args[1:]


class _After(_Hook):
    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        if self.share.gather_output:
            whole = _gathered(output.detach(), self.share.spans)
        else:
            whole = output.detach()
            dist.all_reduce(whole)
        return _guarded(whole, output)


def _guarded(whole: Tensor, part: Tensor) -> Tensor:
    return _NoGradient.apply(whole, part) if part.requires_grad else whole


def _gathered(part: Tensor, spans: Spans) -> Tensor:
    """Collectives take equal sizes, so shorter parts travel padded."""
    sizes = [stop - start for start, stop in spans]
    spare = max(sizes) - part.shape[-1]
    padded = (F.pad(part, (0, spare)) if spare else part).contiguous()
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded)
    return torch.cat([part[..., :size] for part, size in zip(parts, sizes, strict=True)], -1)


class _NoGradient(torch.autograd.Function):
    """A rank's gradients would lack the other ranks' terms."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, part: Tensor) -> Tensor:
        return whole.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise RuntimeError(
            "a tensor-parallel model is for inference: load it without tp_plan, and train with DDP, FSDP2 "
            "or DeepSpeed"
        )

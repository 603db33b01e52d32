"""Run many batches through a model's own forward side by side, one block at a time.

Each batch's forward is a coroutine that waits at the entry of every block, and at the layers that are being
watched. So nothing is computed twice, and nothing is assumed of what a model hands from block to block.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]


class Run(greenlet):
    """One batch's forward. Only one runs at a time, on the caller's thread."""

    def __init__(self, model: nn.Module, ids: Tensor) -> None:
        super().__init__()
        self.model, self.ids = model, ids
        self.stop: nn.Module | None = None  # the block or layer at which it waits
        self.inputs: Tensor | None = None  # if that is a layer
        self.result: Any = None
        # The latest input of a block or of a normalization, which is most often the residual stream,
        # and the first such since the run was resumed.
        self.stream: Tensor | None = None
        self.first_stream: Tensor | None = None
        self.stand_ins: dict[nn.Module, Forward] = {}

    def run(self) -> None:
        options = {"use_cache": False} if hasattr(self.model, "get_input_embeddings") else {}
        self.result = self.model(self.ids, **options)

    def resume(self) -> None:
        """Go on to the next stop."""
        self.first_stream = None
        self.switch()

    def wait(self, module: nn.Module, inputs: Tensor | None = None) -> None:
        self.stop, self.inputs = module, inputs
        try:
            self.parent.switch()  # type: ignore[union-attr]
        finally:
            self.stop = self.inputs = None

    def waits_at(self, layer: nn.Module) -> bool:
        return self.stop is layer and self.inputs is not None


class Lockstep(ExitStack):
    """Inside this context, `stops` drives the runs. The model is as it was afterwards.

    Args:
        device: where to compute. All that lies outside the blocks goes there, and one block at a time.
            None leaves every tensor where it is. On the CPU, 16-bit floats are widened likewise, as most
            processors multiply them many times slower.
        watched: layers at which a run waits, as long as they are in this collection.
    """

    def __init__(
        self, model: nn.Module, device: torch.device | None, watched: Collection[nn.Module] = ()
    ) -> None:
        super().__init__()
        self.model, self.device, self.watched = model, device, watched
        self._runs: list[Run] = []
        self._block = ExitStack()

    def __enter__(self) -> "Lockstep":
        blocks = set(_blocks(self.model))
        inside = {module for block in blocks for module in block.modules()}
        if self.device is not None and any(hasattr(module, "_hf_hook") for module in inside):
            raise ValueError("the model has a device_map, which places its layers: leave device out")
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for module in self.model.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
                if module in blocks or "norm" in type(module).__name__.lower():
                    hook = partial(_before, module in blocks)
                    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            for layer in self.watched:
                stack.enter_context(_intercepted(layer, self.watched))
            outside = (module for module in self.model.modules() if module not in inside)
            stack.enter_context(_resident(outside, self.device))
            stack.push(self._block)
            self.push(stack.pop_all())
        return self

    def start(self, ids: Tensor) -> Run:
        run = Run(
            self.model, ids.to(next(self.model.parameters()).device if self.device is None else self.device)
        )
        self._runs.append(run)
        self.callback(run.throw)  # unwinds a forward that still waits
        run.resume()
        return run

    def stops(self) -> Iterator[nn.Module]:
        """Yields each watched layer when all runs that are headed there have arrived. Resume them all."""
        ranks = {module: rank for rank, module in enumerate(self.model.modules())}
        # Runs part ways where a router picks experts. Taking the earliest stop first brings them together.
        while stops := {(run.stop, run.inputs is not None) for run in self._runs if run.stop is not None}:
            module, is_layer = min(stops, key=lambda stop: (ranks[stop[0]], stop[1]))
            if is_layer:
                yield module
                continue
            self._block.close()
            self._block.enter_context(_resident(module.modules(), self.device))
            for run in self._runs:
                if run.stop is module and run.inputs is None:
                    run.resume()


def forward_by_blocks(model: nn.Module, ids: Iterable[Tensor], device: torch.device | None) -> list[Any]:
    """The model's output for each batch."""
    with Lockstep(model, device) as lockstep:
        runs = [lockstep.start(batch) for batch in ids]
        list(lockstep.stops())
    return [run.result for run in runs]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost module lists."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _blocks(child)


def _before(is_block: bool, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    run, hidden = getcurrent(), next(chain(args, kwargs.values()), None)
    if not isinstance(run, Run):
        return
    if isinstance(hidden, Tensor) and (is_block or run.stream is None or hidden.shape == run.stream.shape):
        run.stream = hidden
        if run.first_stream is None:
            run.first_stream = hidden
    if is_block:
        run.wait(module)


@contextmanager
def _intercepted(layer: nn.Module, watched: Collection[nn.Module]) -> Iterator[None]:
    original, own = layer.forward, vars(layer).get("forward")  # accelerate sets one of its own

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        run, (inputs,) = getcurrent(), (*args, *kwargs.values())
        if not isinstance(run, Run):
            return original(inputs)
        if layer in watched:
            run.wait(layer, inputs)
        return run.stand_ins.get(layer, original)(inputs)

    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward
        if own is not None:
            layer.forward = own


@contextmanager
def _resident(modules: Iterable[nn.Module], device: torch.device | None) -> Iterator[None]:
    """The modules compute on copies of their tensors, and get the originals back."""
    tensors = (chain(module.parameters(False), module.buffers(False)) for module in modules)
    originals = {tensor: tensor.data for tensor in chain.from_iterable(tensors)}
    try:
        for tensor, data in originals.items():
            target = device or data.device
            widen = target.type == "cpu" and data.dtype in (torch.float16, torch.bfloat16)
            tensor.data = data.to(target, torch.float32 if widen else data.dtype)
        yield
    finally:
        for tensor, data in originals.items():
            tensor.data = data

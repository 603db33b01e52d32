"""Quantize layer after layer, each to give the dense model's outputs from the quantized model's inputs.

Every batch goes through the model twice in lockstep: on the float layers, and on those packed so far.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from quantlinear import ops
from quantlinear.config import QuantConfig
from quantlinear.formats.checkpoint import naming
from quantlinear.model.lockstep import Forward, Lockstep, Run
from quantlinear.quantizers.feedback import solve
from quantlinear.quantizers.grid import TINY, Grid
from quantlinear.quantizers.moments import Moments
from quantlinear.selection import Choice, dense_weight, output_head
from quantlinear.weight import PackedWeight

# On a CPU, a batch's temporaries should stay in cache.
_CPU_BATCH_TOKENS = 1024
_GPU_BATCH_TOKENS = 8192


class _Pair(NamedTuple):
    dense: Run
    packed: Run


def calibrate(
    model: nn.Module, choices: Mapping[nn.Module, Choice], ids: Tensor, device: torch.device | None = None
) -> dict[nn.Module, PackedWeight]:
    """Packed weights for those of the chosen layers that the tokens reach. The model is not changed."""
    homes = {layer: dense_weight(layer).device for layer in choices}
    device_type = (device or next(iter(homes.values()))).type
    rows = max(1, (_CPU_BATCH_TOKENS if device_type == "cpu" else _GPU_BATCH_TOKENS) // ids.shape[1])
    head = output_head(model)
    watched = {*choices, *(() if head is None else (head,))}
    weights: dict[nn.Module, PackedWeight] = {}
    stand_ins: dict[nn.Module, Forward] = {}
    with (
        torch.autocast(device_type, enabled=False),  # a caller's would round the Hessians
        Lockstep(model, device, watched) as lockstep,
        tqdm(desc="Calibrating", total=len(choices), unit="layer", mininterval=1) as progress,
    ):
        pairs = [_Pair(lockstep.start(batch), lockstep.start(batch)) for batch in ids.split(rows)]
        for pair in pairs:
            pair.packed.stand_ins = stand_ins
        for stop in lockstep.stops():
            if stop in choices and stop not in weights:
                with naming(choices[stop].name):
                    layers, moments = _observe(stop, pairs, head, routed=".experts." in choices[stop].name)
                    chosen = {layer: choices[layer].config for layer in layers if layer not in weights}
                    solved = _solve(chosen, moments) if moments.tokens else {}
                for layer, weight in solved.items():
                    weights[layer] = weight.to(homes[layer])
                    stand_ins[layer] = partial(_packed_forward, layer, weights[layer])
                watched -= solved.keys()
                progress.update(len(solved))
            if stop is head or len(weights) == len(choices):
                break  # the logits are costly, and nothing needs them
            for run in (run for pair in pairs for run in pair if run.waits_at(stop)):
                run.resume()
    return weights


def _observe(
    layer: nn.Module, pairs: Sequence[_Pair], head: nn.Module | None, routed: bool
) -> tuple[list[nn.Module], Moments]:
    """The layers that take this one's input, and its moments. The dense runs move on past those layers."""
    weight = dense_weight(layer)
    in_features, bias = weight.shape[1], layer._parameters.get("bias")
    moments, siblings = Moments(in_features, weight.device), {layer: None}

    def matrix(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, tensor.shape[-1]).to(weight.device, torch.float32)

    # The two runs' inputs can be compared only where both hold every token, in order.
    aligned = not routed and all(
        run.stop is layer and run.inputs is not None and run.inputs.numel() == run.ids.numel() * in_features
        for pair in pairs
        for run in pair
    )
    adds_to_stream = aligned and layer is not head
    for index, (dense, packed) in enumerate(pairs):
        dense_inputs, before = dense.inputs if dense.stop is layer else None, dense.stream
        outputs = None
        if index == 0 and adds_to_stream and dense_inputs is not None:
            outputs = layer.forward(dense_inputs)
        while dense_inputs is not None and dense.inputs is dense_inputs and dense.stop not in (None, head):
            siblings[dense.stop] = None  # type: ignore[index]
            dense.resume()
        after = dense.first_stream
        if index == 0:
            adds_to_stream = len(siblings) == 1 and _is_sum(after, before, outputs)
        if packed.stop is not layer or packed.inputs is None:
            continue
        inputs = matrix(packed.inputs)
        if adds_to_stream and after is not None and packed.stream is not None:
            # Aim at the dense model's stream, which also cancels the error that the stream has gathered.
            # What follows normalizes it, so a token's error counts relative to its size.
            wanted = matrix(after) - matrix(packed.stream)
            sizes = torch.linalg.vector_norm(matrix(after), dim=1, keepdim=True)
            emphasis = torch.where(sizes > TINY, 1 / sizes, 0)
            moments.add_outputs(inputs * emphasis, (wanted if bias is None else wanted - bias).mul_(emphasis))
        else:
            moments.add(inputs, matrix(dense_inputs) if aligned and dense_inputs is not None else None)
    return list(siblings), moments


def _is_sum(total: Tensor | None, first: Tensor | None, second: Tensor | None) -> bool:
    if total is None or first is None or second is None or not total.shape == first.shape == second.shape:
        return False
    first, second = first.to(total.device), second.to(total.device)
    rounding = 4 * torch.finfo(second.dtype).eps * (first.abs() + second.abs())
    return bool(second.any() and ((first + second - total).abs() <= rounding).all())


def _solve(configs: Mapping[nn.Module, QuantConfig], moments: Moments) -> dict[nn.Module, PackedWeight]:
    """Layers of one input and one config are solved as one matrix."""
    solved = {}
    for config in dict.fromkeys(configs.values()):
        weights = {layer: dense_weight(layer) for layer in configs if configs[layer] == config}
        target, hessian = moments.problem(torch.cat(list(weights.values())))
        grid = Grid(config, target.shape[1], target.device)
        parts = (
            part.split([len(weight) for weight in weights.values()]) for part in solve(target, hessian, grid)
        )
        for (layer, weight), *solution in zip(weights.items(), *parts, strict=True):
            solved[layer] = grid.pack(weight, *solution)
    return solved


def _packed_forward(layer: nn.Module, weight: PackedWeight, inputs: Tensor) -> Tensor:
    device = dense_weight(layer).device
    return ops.linear(inputs.to(device), weight.to(device), layer._parameters.get("bias"))

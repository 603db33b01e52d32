"""One of vLLM's linear layers on packed weights.

q, k and v may differ in format and column order, so they cannot be loaded into one matrix as vLLM does. Each
is collected whole, checked, and cut down to this rank's part.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from quantlinear import ops
from quantlinear.formats.checkpoint import naming
from quantlinear.ops.functional import call
from quantlinear.weight import PackedWeight

_SHARD_INDICES = {None: 0, "q": 0, "k": 1, "v": 2}
Piece = PackedWeight | Tensor  # a layer that was skipped stays a float matrix


class PackedLinearMethod(LinearMethodBase):
    """`sources` has the dtypes of the tensors of each of the checkpoint's layers that make up this one."""

    def __init__(self, sources: Mapping[str, Mapping[str, torch.dtype]]) -> None:
        self.sources = sources
        self.waiting: dict[str, dict[str, Tensor]] = {name: {} for name in sources}
        self.loaded: dict[str, list[Piece]] = {}
        self.gathers_input = False
        self.padding = (0, 0)  # zeros before and after this rank's outputs

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        """Empty stand-ins, through which vLLM's loader hands over the checkpoint's tensors."""
        self.engine_settings = get_current_vllm_config().additional_config
        self.device = torch.empty(0).device
        for parts in self.sources.values():
            for part in parts.keys() - {"bias"}:
                stand_in: Any = nn.Parameter(torch.empty(0, dtype=parts[part]), requires_grad=False)
                stand_in.weight_loader = partial(self._receive, layer, part)
                layer.register_parameter(part, stand_in)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        return layer  # a packed head has a weight of its own, whatever the config says

    def _receive(self, layer: Any, part: str, _: Tensor, tensor: Tensor, shard: Any = None) -> None:
        index = _SHARD_INDICES.get(shard, shard)
        name = list(self.sources)[index]
        tensors = self.waiting[name]
        tensors[part] = tensor.to("cpu", copy=True)  # a streaming loader reuses its buffer
        if tensors.keys() >= self.sources[name].keys() - {"bias"}:
            with naming(name):
                is_float = tensors.keys() == {"weight"}
                pieces = self._cut(layer, index, tensors["weight"] if is_float else ops.from_tensors(tensors))
            tensors.clear()
            self.loaded[name] = [
                p.to(self.device, layer.params_dtype, copy=True)
                if isinstance(p, Tensor)
                else p.to(self.device)
                for p in pieces
            ]

    def _cut(self, layer: Any, index: int, whole: Piece) -> list[Piece]:
        shape = _shape(whole)
        if isinstance(layer, ParallelLMHead):
            _check_shape(shape, layer.org_vocab_size, layer.input_size)
            start, stop = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
            self.padding = (0, layer.num_embeddings_per_partition - (stop - start))
            return [_rows(whole, start, stop)]
        rank, ranks = layer.tp_rank, layer.tp_size
        if isinstance(layer, RowParallelLinear):
            _check_shape(shape, layer.output_size, layer.input_size)
            assert isinstance(whole, PackedWeight)  # a float one is left to vLLM
            if ranks == 1:
                return [whole]
            if not whole.format.permuted:
                return [ops.shard_columns(whole, rank, ranks)]
            # Sorted columns mix all ranks' inputs. A rank computes some outputs, and vLLM's sum joins them.
            start, stop = ops.share(layer.output_size, rank, ranks)
            self.gathers_input, self.padding = True, (start, layer.output_size - stop)
            return [_rows(whole, start, stop)]

        sizes = layer.output_partition_sizes
        # Where there are fewer key-value heads than ranks, several ranks hold each.
        copies = [1, *[layer.num_kv_head_replicas] * 2] if isinstance(layer, QKVParallelLinear) else None
        runs = list(zip(sizes, copies or [1] * len(sizes), strict=True))
        runs = runs if len(self.sources) == 1 else [runs[index]]
        offsets = [0, *accumulate(size * ranks // copy for size, copy in runs)]
        _check_shape(shape, offsets[-1], layer.input_size)
        if ranks == 1:
            return [whole]
        starts = (offset + rank // copy * size for offset, (size, copy) in zip(offsets, runs, strict=False))
        return [_rows(whole, start, start + size) for start, (size, _) in zip(starts, runs, strict=True)]

    def process_weights_after_loading(self, layer: Any) -> None:
        for name, parts in self.sources.items():
            if name not in self.loaded:
                raise ValueError(f"the checkpoint lacks {name}")
            if "bias" in parts and layer.bias is None:
                raise ValueError(f"{name} has a bias in the checkpoint, and vLLM's layer has none")
        pieces = _joined([piece for name in self.sources for piece in self.loaded.pop(name)])
        packed = [piece for piece in pieces if isinstance(piece, PackedWeight)]
        self.formats = [weight.format.code for weight in packed]
        self.operands = [weight.operands for weight in packed]
        self.floats = [(index, piece) for index, piece in enumerate(pieces) if isinstance(piece, Tensor)]
        # vLLM's LoRA reads the device and the dtype from this.
        layer.weight = nn.Parameter(torch.empty(0, dtype=layer.params_dtype, device=self.device), False)
        # A compiled graph is specialised to the formats, so they belong in the key of vLLM's cache.
        formats = [str(getattr(piece, "format", None)) for piece in pieces], self.formats
        self.engine_settings.setdefault("quantlinear", {})[layer.prefix] = formats

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.gathers_input:
            x = tensor_model_parallel_all_gather(x)
        if len(self.formats) == 1 and not self.floats and self.padding == (0, 0):
            return call(x, (*self.operands[0], bias, None, None), self.formats, (1.0,), 0)[0]
        operands = [tensor for weight in self.operands for tensor in (*weight, None, None, None)]
        results = list(call(x, operands, self.formats, [1.0] * len(self.formats), 0))
        for index, matrix in self.floats:
            results.insert(index, F.linear(x, matrix))
        y = F.pad(results[0], self.padding) if len(results) == 1 else torch.cat(results, -1)
        return y if bias is None else y + bias


def _shape(piece: Piece) -> tuple[int, ...]:
    if isinstance(piece, Tensor):
        return tuple(piece.shape)
    return piece.format.out_features, piece.format.in_features


def _check_shape(shape: tuple[int, ...], *expected: int) -> None:
    if shape != expected:
        raise ValueError(f"its shape is {list(shape)}, but config.json asks for {list(expected)}")


def _rows(piece: Piece, start: int, stop: int) -> Piece:
    return piece[start:stop] if isinstance(piece, Tensor) else ops.slice_rows(piece, start, stop)


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Weights that differ only in their rows become one, whose result needs no concatenating."""
    weights = [piece for piece in pieces if isinstance(piece, PackedWeight)]
    if len(weights) < max(len(pieces), 2) or not all(_alike(*pair) for pair in pairwise(weights)):
        return pieces
    tensors = weights[0].tensors()
    for name in tensors.keys() - {"table", "columns"}:
        tensors[name] = torch.cat([weight.tensors()[name] for weight in weights])
    return [PackedWeight(replace(weights[0].format, out_features=len(tensors["qweight"])), **tensors)]


def _alike(first: PackedWeight, second: PackedWeight) -> bool:
    a, b = ({**vars(weight.format), "out_features": None} for weight in (first, second))
    shared = (first.table, second.table), (first.columns, second.columns)
    return a == b and all(one is None or other is None or torch.equal(one, other) for one, other in shared)

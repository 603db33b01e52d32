"""Turn a checkpoint and a model class into one rank's, which `from_pretrained` loads like any other."""

import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from transformers import PreTrainedConfig

from quantlinear import ops
from quantlinear.config import QuantConfig
from quantlinear.derived import derived, namesake
from quantlinear.formats.checkpoint import Checkpoint, PackedLayer, naming
from quantlinear.formats.files import StoredTensor
from quantlinear.formats.heap import HeapTrimmer
from quantlinear.parallel import MARK, refuse_if_sharded
from quantlinear.parallel.adapters import bias_once, cut_adapter, withhold_adapter
from quantlinear.parallel.exchange import Exchanges
from quantlinear.parallel.shares import INPUTS, OUTPUTS, Share, divide
from quantlinear.quantizers import quantize_weight
from quantlinear.renaming import renamed
from quantlinear.selection import choose_layers
from quantlinear.weight import PackedWeight
from quantlinear.weight.format import round_up


def join_ranks(options: dict[str, Any]) -> bool:
    """Whether `from_pretrained`'s options ask for several ranks. If so, they then name this rank's device."""
    plan, size = options.pop("tp_plan", None), options.pop("tp_size", None)
    if plan is None and size is None:
        return False
    if plan not in (None, "auto"):
        raise ValueError(f'tp_plan must be "auto", which is the plan of the architecture, got {plan!r}')
    for option in ("device_map", "device_mesh", "distributed_config", "max_memory"):
        if options.get(option) is not None:
            raise ValueError(f"tp_plan places each rank's part itself, and cannot be combined with {option}")
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if size not in (None, world_size):
        raise ValueError(
            f"tp_size={size} needs that many processes from torchrun, and there are {world_size}"
        )
    on_gpu = torch.cuda.is_available() and (not dist.is_initialized() or "nccl" in dist.get_backend_config())
    if on_gpu:
        index, count = (
            int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())),
            torch.cuda.device_count(),
        )
        if index >= count:
            raise ValueError(f"each rank needs a GPU of its own, and local rank {index} finds only {count}")
        torch.cuda.set_device(index)
        options["device_map"] = {"": index}
    if world_size > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if on_gpu else "gloo")
    return world_size > 1


class RankPart:
    """Making it cuts the checkpoint down. Load with `model_class`, and pass the model to `connect`."""

    def __init__(
        self,
        kind: Any,
        config: PreTrainedConfig,
        checkpoint: Checkpoint,
        quantize: QuantConfig | None,
        dtype: torch.dtype | str,
        device_map: Mapping[str, int] | None,
    ) -> None:
        self._kind, self._checkpoint, self._rank = kind, checkpoint, dist.get_rank()
        self._device, self._heap = torch.device(device_map[""] if device_map else "cpu"), HeapTrimmer()
        with torch.device("meta"):
            whole = kind(deepcopy(config))
        self._shapes = {key: tuple(tensor.shape) for key, tensor in whole.state_dict().items()}
        self._keys, rearranged = _stored_keys(whole, checkpoint)
        packed = {
            key.removesuffix(".weight"): layer
            for key, stored in self._keys.items()
            if (layer := stored.removesuffix(".weight")) in checkpoint.layers
        }
        formats = {name: checkpoint.layers[layer].format for name, layer in packed.items()}
        configs = dict(choose_layers(whole, quantize).values()) if quantize else {}
        for name, settings in configs.items():
            self._copy_tied(whole, f"{name}.weight")
            formats[name] = settings.weight_format(*reversed(self._shapes[f"{name}.weight"]))
        self._division = divide(whole, formats, dist.get_world_size())

        shares = self._division.shares
        if unreadable := rearranged & {*shares, *configs}:
            raise ValueError(
                f"transformers rearranges {min(unreadable)} as it loads, so no rank can read its part alone. "
                "Convert it once, with `quantlinear quantize MODEL --output FOLDER`, and load that"
            )
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        for name, settings in configs.items():
            self._quantize(name, shares.get(name), settings, dtype)  # type: ignore[arg-type]
        for name, share in shares.items():
            if name in packed:
                self._cut_packed(name, packed[name], share)
            elif name not in configs:
                self._cut_float(f"{name}.weight", share)
            self._cut_float(f"{name}.bias", share)

    @property
    def model_class(self) -> Any:
        def construct(model: nn.Module, *args: Any, **kwargs: Any) -> None:
            self._kind.__init__(model, *args, **kwargs)
            for name, share in self._division.shares.items():
                _narrow(model.get_submodule(name), share, self._rank)
            for name, queries in self._division.query_groups.items():
                vars(model.get_submodule(name))["num_key_value_groups"] = queries

        return namesake(self._kind, {"__init__": wraps(self._kind.__init__)(construct)})

    def connect(self, model: Any) -> None:
        model.__class__ = derived(self._kind, _sharded_methods)
        for parameter in model.parameters():
            parameter.requires_grad = False
        shares = self._division.shares
        Exchanges(model, shares, self._rank)
        model.register_load_state_dict_pre_hook(partial(cut_adapter, shares, self._rank))
        model.register_state_dict_post_hook(withhold_adapter)
        for part in (model, model.base_model):
            vars(part)[MARK] = True

    def _copy_tied(self, model: Any, key: str) -> None:
        """A head that is to be packed parts from its embedding, and the checkpoint has only one of them."""
        tensors = self._checkpoint.tensors
        for pair in model.all_tied_weights_keys.items():
            for present, absent in (pair, pair[::-1]):
                if key in pair and present in self._keys and absent not in self._keys:
                    tensors[absent], self._keys[absent] = tensors[self._keys[present]], absent

    def _check(self, key: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        """A part of a tensor that is too large would pass every later check."""
        if found != expected:
            raise ValueError(
                f"{key} has shape {list(found)} in the checkpoint, but config.json asks for {list(expected)}"
            )

    def _cut_float(self, key: str, share: Share) -> None:
        tensors, (start, stop) = self._checkpoint.tensors, share.spans[self._rank]
        stored_key = self._keys.get(key)
        if stored_key is None:
            return
        stored, weight_shape = tensors[stored_key], self._shapes[key.rpartition(".")[0] + ".weight"]
        is_bias = key.endswith(".bias")
        self._check(key, stored.shape, weight_shape[:1] if is_bias else weight_shape)
        if is_bias and share.axis == INPUTS:
            tensors[stored_key] = _in_memory(bias_once(stored.read(), self._rank))
            return
        index = (slice(None),) * share.axis + (slice(start, stop),)
        shape = tuple(stored.meta()[index].shape)
        tensors[stored_key] = StoredTensor(shape, stored.dtype, partial(stored.__getitem__, index))

    def _cut_packed(self, name: str, layer: str, share: Share) -> None:
        format = self._checkpoint.layers[layer].format
        self._check(name, (format.out_features, format.in_features), self._shapes[f"{name}.weight"])
        parts: dict[str, Any] = {}
        for part, (shape, _) in format.tensor_specs().items():
            stored = self._checkpoint.tensors.pop(f"{layer}.{part}")
            parts[part] = stored if len(shape) == 2 else stored.read()
        cut = ops.slice_rows if share.axis == OUTPUTS else ops.slice_columns
        self._put(layer, cut(PackedWeight(format, **parts), *share.spans[self._rank]))

    def _quantize(self, name: str, share: Share | None, config: QuantConfig, dtype: torch.dtype) -> None:
        """Whole groups are rounded, so the codes are those that one process would get."""
        key, shape = f"{name}.weight", self._shapes[f"{name}.weight"]
        if key not in self._keys:
            raise ValueError(f"the checkpoint lacks {key}, which config.json asks for")
        stored = self._checkpoint.tensors.pop(self._keys[key])
        self._check(key, stored.shape, shape)
        start, stop = share.spans[self._rank] if share else (0, shape[0])
        with naming(name):
            if share is None or share.axis == OUTPUTS:
                weight = quantize_weight(stored[start:stop].to(self._device, dtype), config)
            else:
                group = shape[1] if config.group_size == -1 else config.group_size
                first = start // group * group
                groups = stored[:, first : round_up(stop, group)].to(self._device, dtype)
                weight = ops.slice_columns(quantize_weight(groups, config), start - first, stop - first)
        self._put(self._keys[key].removesuffix(".weight"), weight)

    def _put(self, layer: str, weight: PackedWeight) -> None:
        checkpoint = self._checkpoint
        for part, tensor in ops.to_tensors(weight.to(self._device)).items():
            checkpoint.tensors[f"{layer}.{part}"] = _in_memory(tensor)
        known = checkpoint.layers.get(
            layer, PackedLayer(weight.format, f"{layer}.bias" in checkpoint.tensors)
        )
        checkpoint.layers[layer] = known._replace(format=weight.format)
        self._heap.count(weight.format.nbytes if self._device.type == "cpu" else 0)


def _stored_keys(model: Any, checkpoint: Checkpoint) -> tuple[dict[str, str], set[str]]:
    """From a float model's keys to the checkpoint's, and the modules whose tensors are not merely renamed.

    A packed layer goes by the `weight` that it replaces.
    """
    native = any(layer.native for layer in checkpoint.layers.values())
    state = model.state_dict()
    # Some writers give a packed layer a bias that the architecture lacks.
    known = state | {key.removesuffix("weight") + "bias": None for key in state if key.endswith(".weight")}
    keys, rearranged = {}, set()
    stored_keys = [*checkpoint.tensors, *(f"{layer}.weight" for layer in checkpoint.layers)]
    for stored, (key, converted) in zip(stored_keys, renamed(model, stored_keys, known, native), strict=True):
        if converted:
            rearranged.add(key.rpartition(".")[0])
        else:
            keys[key] = stored
    return keys, rearranged


def _in_memory(tensor: Tensor) -> StoredTensor:
    return StoredTensor(tuple(tensor.shape), tensor.dtype, tensor.detach)


def _narrow(layer: Any, share: Share, rank: int) -> None:
    start, stop = share.spans[rank]
    layer.weight = nn.Parameter(layer.weight.narrow(share.axis, 0, stop - start).contiguous())
    if isinstance(layer, nn.Embedding):
        layer.embedding_dim = stop - start
        return
    layer.out_features, layer.in_features = layer.weight.shape
    if layer.bias is not None:
        layer.bias = nn.Parameter(layer.bias[: layer.out_features])


def _sharded_methods(plain: Any) -> dict[str, Callable[..., Any]]:
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        refuse_if_sharded(self, "save")

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Ranks that sampled different tokens would add up parts of different sequences.
        generators = [torch, torch.cuda] if self.device.type == "cuda" else [torch]
        states = [generator.get_rng_state() for generator in generators]
        dist.broadcast_object_list(states)
        for generator, state in zip(generators, states, strict=True):
            generator.set_rng_state(state)
        return plain.generate(self, *args, **kwargs)

    methods: dict[str, Callable[..., Any]] = {"save_pretrained": save_pretrained}
    return methods | ({"generate": wraps(plain.generate)(generate)} if hasattr(plain, "generate") else {})

"""Which part of each layer a rank holds, by the `tp_plan` that transformers has for the architecture."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from quantlinear.ops import share
from quantlinear.selection import is_dense_linear, is_transposed
from quantlinear.weight import WeightFormat

Spans = tuple[tuple[int, int], ...]  # each rank's start and stop

OUTPUTS, INPUTS = 0, 1  # the axes of a linear layer's weight
_GATHERED = ("colwise_gather_output", "colwise_rep")
_SPLIT = ("rowwise_split_input", "rowwise_rep")
# These leave a module whole on every rank, and differ only in their gradients.
_WHOLE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj")


class Share(NamedTuple):
    """One layer's division, and what must happen around its call."""

    axis: int  # of the weight
    spans: Spans
    gather_input: Spans = ()
    split_input: bool = False
    gather_output: bool = False
    sum_output: bool = False


class Division(NamedTuple):
    shares: dict[str, Share]
    query_groups: dict[str, int]  # for attention whose key-value heads are on several ranks: queries to each


def divide(model: Any, formats: Mapping[str, WeightFormat], world_size: int) -> Division:
    """`model` is a float one on the meta device, and `formats` names the layers that will be packed."""
    division = Division({}, {})
    paired: dict[str, dict[str, str]] = defaultdict(dict)
    for name, style in _styles(model).items():
        layer = model.get_submodule(name)
        if style in _GATHERED:
            spans = _spans(layer.out_features, layer.out_features, world_size)
            division.shares[name] = Share(OUTPUTS, spans, gather_output=True)
        elif style in _SPLIT:
            spans = _spans(layer.in_features, layer.in_features, world_size)
            division.shares[name] = Share(INPUTS, spans, split_input=True, sum_output=True)
        else:
            paired[name.rpartition(".")[0]][name] = style
    for parent, styles in paired.items():
        _divide_pairs(model, parent, styles, world_size, division)

    for name, part in division.shares.items():
        # Sorted columns mix every rank's inputs in each group, so such a layer is divided by its outputs.
        if part.axis == INPUTS and name in formats and formats[name].permuted:
            outputs = formats[name].out_features
            inputs = () if part.split_input else part.spans
            spans = _spans(outputs, outputs, world_size)
            division.shares[name] = Share(OUTPUTS, spans, gather_input=inputs, gather_output=True)
    _divide_embedding(model, formats, world_size, division.shares)
    return division


def _styles(model: Any) -> dict[str, str]:
    """The plan's style for each linear layer that it divides."""
    plan, kind = model.tp_plan or {}, type(model).__name__
    if "colwise" not in plan.values() and not set(plan.values()) & set(_SPLIT):
        raise ValueError(f"transformers has no tp_plan for {kind}: use device_map to spread it over devices")
    styles = {}
    for name, part in (*model.named_modules(), *model.named_parameters()):
        style = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name), "replicate")
        if style in _WHOLE or isinstance(part, nn.Embedding):
            continue
        linear = isinstance(part, nn.Module) and is_dense_linear(part) and not is_transposed(part)
        if not linear or style not in ("colwise", "rowwise", *_GATHERED, *_SPLIT):
            raise ValueError(
                f"the tp_plan of {kind} divides {name} as {style!r}, and quantlinear divides only linear "
                "layers and embeddings: use device_map to spread it over devices"
            )
        styles[name] = style
    return styles


def _divide_pairs(model: Any, name: str, styles: dict[str, str], world_size: int, division: Division) -> None:
    """A module's "colwise" layers feed its "rowwise" one, so all take the same heads or hidden units."""
    parent = model.get_submodule(name)
    sizes = {
        child: getattr(model.get_submodule(child), "out_features" if style == "colwise" else "in_features")
        for child, style in styles.items()
    }
    keys, values = f"{name}.k_proj", f"{name}.v_proj"
    copied: tuple[str, ...] = ()
    if keys in sizes and hasattr(parent, "head_dim"):
        units = heads = sizes[keys] // parent.head_dim
        queries = getattr(parent, "num_key_value_groups", 1)
        if heads < world_size and not world_size % heads and not queries % (world_size // heads):
            units, copied = world_size, (keys, values)
            division.query_groups[name] = queries * heads // world_size
    elif hasattr(parent, "head_dim") or "attention" in type(parent).__name__.lower():
        # The layout of its heads is unknown, so it gets the equal parts that the plan was written for.
        units = math.gcd(model.config.get_text_config().num_attention_heads, world_size)
    elif len(set(sizes.values())) == 1 and len(set(styles.values())) == 2:
        units = next(iter(sizes.values()))
    else:
        units = world_size
    if units < world_size or any(size % units for child, size in sizes.items() if child not in copied):
        raise ValueError(f"the heads or features of {name} cannot be divided among {world_size} ranks")

    for child, size in sizes.items():
        if child in copied:
            spans = tuple(span for span in _spans(size, heads, heads) for _ in range(world_size // heads))
        else:
            spans = _spans(size, units, world_size)
        by_inputs = styles[child] == "rowwise"
        division.shares[child] = Share(INPUTS if by_inputs else OUTPUTS, spans, sum_output=by_inputs)


def _divide_embedding(
    model: Any, formats: Mapping[str, WeightFormat], world_size: int, shares: dict[str, Share]
) -> None:
    """By features, which needs no masking of ids. A tied head follows, and other tied layers stay whole."""
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), names.get(model.get_output_embeddings())
    pairs = [{key.rpartition(".")[0] for key in pair} for pair in model.all_tied_weights_keys.items()]
    tied = {name for pair in pairs if pair.isdisjoint(formats) for name in pair}
    for name in tied & shares.keys():
        if not (shares[name].gather_output or shares[name].split_input):
            raise ValueError(f"{name} shares its weight with another layer, and cannot be divided")
        del shares[name]
    # A forward of another kind might need whole vectors, as one that normalizes them does.
    plain = type(embedding) is nn.Embedding or type(embedding).__name__.endswith("ScaledWordEmbedding")
    if not plain or embedding.max_norm is not None or tied not in (set(), {names[embedding], head}):
        return
    spans = _spans(embedding.embedding_dim, embedding.embedding_dim, world_size)
    if tied:
        if head is None or not is_dense_linear(model.get_submodule(head)):
            return
        shares[head] = Share(INPUTS, spans, split_input=True, sum_output=True)
    shares[names[embedding]] = Share(INPUTS, spans, gather_output=True)


def _spans(size: int, units: int, world_size: int) -> Spans:
    edges = (share(units, rank, world_size) for rank in range(world_size))
    return tuple((start * size // units, stop * size // units) for start, stop in edges)

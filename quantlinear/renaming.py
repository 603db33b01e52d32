"""From a checkpoint's keys to a model's, by the route that transformers gives tensors as it loads them."""

from collections.abc import Iterable, Iterator
from typing import Any

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


def renamed(
    model: PreTrainedModel, stored_keys: Iterable[str], known: dict[str, Any], native: bool
) -> Iterator[tuple[str, bool]]:
    """Each key's name among the `known` ones, if it has one, and whether transformers rearranges its values.

    A `native` checkpoint has the model's own names already.
    """
    conversions = [] if native else get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    for stored in stored_keys:
        key, converted = rename_source_key(stored, renamings, converters, model.base_model_prefix, known)
        yield (stored, False) if key not in known and stored in known else (key, converted is not None)

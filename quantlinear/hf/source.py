"""A hub name or a path, as a folder and the transformers objects that describe its model."""

import json
import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from quantlinear.formats.files import read_json
from quantlinear.formats.folder import Folder
from quantlinear.formats.settings import SIDE_FILES

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")
_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json", *SIDE_FILES)
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")
_KEYWORD_KEYS = ("model_type", "dtype", "torch_dtype", *_ACTIVATION_KEYS)
_UNDECLARED_KEYS = ("rope_theta", "rope_scaling", "quantization_config")


@dataclass(frozen=True)
class Source:
    name: str  # as transformers and PEFT know the model
    folder: Folder
    weight_file: Path | None = None  # where the user named one
    options: dict[str, Any] = field(default_factory=dict)
    commit: str | None = None  # on the hub

    def read(self, file_name: str) -> dict[str, Any] | None:
        path = self.folder.path / file_name
        return read_json(path) if path.is_file() else None


def open_source(name_or_path: str | os.PathLike[str], **options: Any) -> Source:
    """For a hub name, this downloads the configs. Other files follow as they are asked for."""
    name, subfolder = os.fspath(name_or_path), options.get("subfolder") or ""
    path = Path(name).expanduser()
    if path.is_file():
        return Source(str(path.parent), Folder(path.parent), path)
    if name and path.is_dir():
        return Source(str(path / subfolder), Folder(path / subfolder))
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise FileNotFoundError(f"{name!r} is neither a folder nor the name of a model on the hub") from None
    prefix = f"{subfolder.strip('/')}/" if subfolder else ""
    hub = {key: value for key, value in options.items() if key != "subfolder"}

    def download(patterns: list[str]) -> Path:
        # The hub warns when nothing matches, so the configs, which are cached, are asked for each time.
        allowed = [prefix + pattern for pattern in (*_CONFIGS, *patterns)]
        # A wildcard would also match the files of subfolders, which hold other variants of the model.
        deeper = [f"{prefix}*/*"] if any("*" in pattern for pattern in patterns) else None
        try:
            return Path(snapshot_download(name, allow_patterns=allowed, ignore_patterns=deeper, **hub))
        except (LocalEntryNotFoundError, RepositoryNotFoundError) as error:
            # A mistyped folder ends here too, and the hub's own words do not always name it.
            raise FileNotFoundError(
                f"{name!r} is no folder, and could not be had from the hub: {error}"
            ) from error

    root = download([])
    hub["revision"] = root.name  # the commit, so that all files are of one state
    return Source(name, Folder(root / prefix, download), None, {**options, "revision": root.name}, root.name)


def model_config(
    source: Source, content: Mapping[str, Any], **overrides: Any
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The config for the content of config.json, and the overrides that are not its own."""
    if overrides.get("trust_remote_code") and "auto_map" in content:
        return AutoConfig.from_pretrained(
            source.name, return_unused_kwargs=True, **source.options, **overrides
        )
    # AutoConfig reads files only, and none with a byte-order mark.
    with TemporaryDirectory() as clean:
        Path(clean, "config.json").write_text(json.dumps(_tidied(content)))
        try:
            return AutoConfig.from_pretrained(
                clean, return_unused_kwargs=True, **{**overrides, "trust_remote_code": False}
            )
        except Exception as error:  # each config class has validation errors of its own
            cause = str(error).replace(clean, source.name)
            raise ValueError(f"{source.folder.path / 'config.json'} is not usable: {cause}") from None


def _tidied(content: Mapping[str, Any]) -> dict[str, Any]:
    """Undo slips of hand editing. transformers would pass over a key in another case, and use its default."""
    spellings = {key.strip().lower(): key for key in content}
    model_type = str(content.get(spellings.get("model_type", ""))).strip().lower()
    kind = transformers.CONFIG_MAPPING[model_type] if model_type in transformers.CONFIG_MAPPING else None
    known = {entry.name: entry for entry in fields(kind or PreTrainedConfig)}
    tidied = dict(content)
    for key in spellings.keys() & {*known, *_KEYWORD_KEYS, *_UNDECLARED_KEYS}:
        value = tidied.pop(spellings[key])
        if key in _KEYWORD_KEYS and isinstance(value, str):
            value = value.strip().lower()
            if (
                key in _ACTIVATION_KEYS
                and key in known
                and known[key].default in ACT2FN
                and value not in ACT2FN
            ):
                raise ValueError(f"config.json has {key}={value!r}, an activation that transformers lacks")
        elif isinstance(value, float) and value.is_integer() and _takes_integers(known.get(key)):
            value = int(value)
        tidied[key] = value
    return tidied


def _takes_integers(entry: Field[Any] | None) -> bool:
    return entry is not None and "int" in str(entry.type) and "float" not in str(entry.type)


def model_class(source: Source, config: PreTrainedConfig, trust_remote_code: bool) -> type[PreTrainedModel]:
    """The class that the config names, or else its kind's causal language model."""
    remote = getattr(config, "auto_map", {}).get("AutoModelForCausalLM")
    if remote and trust_remote_code:
        found = get_class_from_dynamic_module(remote, source.name, **source.options)
        found.register_for_auto_class("AutoModelForCausalLM")  # type: ignore[attr-defined]
        return add_generation_mixin_to_remote_model(found)
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, PreTrainedModel):
            if named.config_class is type(config):
                return named
    if causal is None:
        raise ValueError(f"{source.name}: config.json names no architecture that transformers has")
    return causal


def generation_config(source: Source) -> GenerationConfig | None:
    content = source.read("generation_config.json")
    return None if content is None else GenerationConfig.from_dict(content)

"""A model's tokenizer: its files, and loading it."""

import codecs
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoTokenizer

from quantlinear.hf.adapters import base_source
from quantlinear.hf.source import Source, model_config, open_source

_VOCABULARIES = ("tokenizer.json", "vocab*", "*.model", "*.spm", "*.tiktoken", "tekken.json")
_FILES = (
    *_VOCABULARIES,
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "merges.txt", "bpe.codes"),
    *("chat_template.*", "*processor_config.json", "tokenization_*.py"),
)
_TEMPLATES = "additional_chat_templates"


def copy_tokenizer(source: Source, target: Path) -> None:
    """Copy whatever tokenizer files the source has, without the byte-order marks that stop transformers."""
    root = source.folder.path
    for file in (*source.folder.find(*_FILES), *sorted(root.glob(f"{_TEMPLATES}/*.jinja"))):
        copy = target / file.relative_to(root)
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))


def load_tokenizer(name_or_path: str | os.PathLike[str], **hub_options: Any) -> Any:
    """An adapter without a vocabulary has its base's tokenizer, and its own settings and chat template."""
    named = open_source(name_or_path, **hub_options)
    has_own = bool(named.folder.find(*_VOCABULARIES))
    source = named if has_own else base_source(named, hub_options)
    content = source.read("config.json")
    config = model_config(source, content)[0] if content else None
    absent = ValueError(f"{source.name} has no tokenizer files: name a model that has them with --tokenizer")
    with TemporaryDirectory() as clean:
        copy_tokenizer(source, Path(clean))
        if source is not named:
            copy_tokenizer(named, Path(clean))
        if not os.listdir(clean):
            raise absent
        try:
            tokenizer = AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
        except Exception as error:  # tokenizers raises the base class
            cause = str(error).replace(clean, source.name)
            raise ValueError(f"the tokenizer of {source.name} does not load: {cause}") from None
    # Without a vocabulary, transformers makes up a tokenizer that knows the special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise absent
    tokenizer.name_or_path = source.name
    return tokenizer

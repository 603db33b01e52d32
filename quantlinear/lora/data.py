"""Training text, from a plain text or JSON Lines file to windows of token ids."""

import json
from array import array
from bisect import bisect_left
from collections.abc import Iterator, MutableSequence, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

JSON_LINES = (".jsonl", ".ndjson", ".json")
IGNORED = -100  # the label that transformers leaves out of the loss
# Characters that are tokenized at a time, and those on each side that give them their context.
_PIECE, _MARGIN = 1 << 17, 1 << 10


def read_documents(path: Path, tokenizer: Any, verbatim: bool = False) -> list[Tensor]:
    """The token ids of each record, or of a plain text file as a whole. Blank lines are passed over.

    `verbatim` takes plain text as it is, with its inner blank lines and no end token, for measurements.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}, line {number}: it is not UTF-8 text") from None
    # splitlines would also cut at the separators that JSON allows inside a string.
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise ValueError(f"{path} holds no text")
    if path.suffix.lower() not in JSON_LINES:
        if verbatim:
            return [_checked(_token_ids(text.rstrip(), tokenizer))]
        return [_encode_text("\n".join(lines.values()), tokenizer)]
    documents = []
    for number, line in lines.items():
        try:
            documents.append(_encode_record(line, tokenizer))
        except Exception as error:  # chat templates and tokenizers raise kinds of their own
            raise ValueError(f"{path}, line {number}: {error}") from None
    return documents


def _encode_record(line: str, tokenizer: Any) -> Tensor:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not one JSON object on one line ({error.msg} at column {error.colno})") from None
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("an escape stands for half a character, which is not valid Unicode") from None
    given = [key for key in ("text", "messages") if isinstance(record, dict) and record.get(key) is not None]
    if len(given) != 1:
        raise ValueError('a record must be an object with either "text" or "messages"')
    if given == ["messages"]:
        return _encode_messages(record["messages"], tokenizer)
    if not isinstance(record["text"], str) or not record["text"].strip():
        raise ValueError('"text" must be a string that is not blank')
    return _encode_text(record["text"], tokenizer)


def _encode_text(text: str, tokenizer: Any) -> Tensor:
    ids = _token_ids(text, tokenizer)
    if tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in ids[-1:]:
        ids.append(tokenizer.eos_token_id)
    return _checked(ids)


def _token_ids(text: str, tokenizer: Any) -> MutableSequence[int]:
    """A tokenizer takes 150 bytes for each character, so a long text goes in pieces if they fit together."""
    ids = _in_pieces(text, tokenizer) if len(text) > _PIECE and getattr(tokenizer, "is_fast", False) else None
    if ids is None:
        return tokenizer(text, verbose=False).input_ids
    sample = tokenizer("a", return_special_tokens_mask=True)
    own = [index for index, added in enumerate(sample.special_tokens_mask) if not added]
    return array("i", sample.input_ids[: own[0]]) + ids + array("i", sample.input_ids[own[-1] + 1 :])


def _in_pieces(text: str, tokenizer: Any) -> "array[int] | None":
    ids, seam = array("i"), None
    for start in range(0, len(text), _PIECE):
        first, stop = max(0, start - _MARGIN), start + _PIECE
        piece = tokenizer(
            text[first : stop + _MARGIN], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        places = [first + begin for begin, _ in piece.offset_mapping]
        low, high = bisect_left(places, start), bisect_left(places, stop) if stop < len(text) else len(places)
        tokens = list(zip(places, piece.input_ids, strict=True))
        if start and (not low or tokens[low - 1 : low + 1] != seam):  # a word that outruns the margin
            return None
        ids.extend(piece.input_ids[low:high])
        seam = tokens[high - 1 : high + 1]
    return ids


def _encode_messages(messages: Any, tokenizer: Any) -> Tensor:
    if not isinstance(messages, list) or not messages:
        raise ValueError('"messages" must be a list that is not empty')
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise ValueError(f'message {number} must be an object with a "role"')
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise ValueError(f'message {number} must have a string as its "content"')
    if not tokenizer.chat_template:
        raise ValueError('"messages" need a chat template, and the tokenizer has none')
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    return _checked(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def _checked(ids: Sequence[int]) -> Tensor:
    if len(ids) < 2:
        raise ValueError("the text has fewer than two tokens, so nothing can be predicted")
    return torch.from_numpy(numpy.array(ids, numpy.int32))


def windows(documents: Sequence[Tensor], length: int) -> Iterator[Tensor]:
    """Long documents are cut, not shortened. Windows overlap by one token, so each token is a target once."""
    for ids in documents:
        yield from (ids[start : start + length] for start in range(0, len(ids) - 1, length - 1))


def collate(batch: list[Tensor]) -> dict[str, Tensor]:
    """Padding is told by position and not by its token, which is often the end of text."""
    labels = pad_sequence(batch, batch_first=True, padding_value=IGNORED).long()
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != IGNORED).long(), "labels": labels}

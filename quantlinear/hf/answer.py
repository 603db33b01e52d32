"""Answer one prompt as a stream of text, and measure how it went."""

import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, TextStreamer

from quantlinear.hf.compiling import will_compile
from quantlinear.hf.generate import generate
from quantlinear.model.explain import explain
from quantlinear.model.tokens import context_length


@dataclass(frozen=True)
class Sampling:
    """What is None comes from the model's generation config. A temperature of 0 is greedy."""

    max_new_tokens: int = 256
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        limits = {
            "max_new_tokens": ("1 or more", lambda value: value >= 1),
            "temperature": ("0 or more", lambda value: 0 <= value < float("inf")),
            "top_k": ("0 or more", lambda value: value >= 0),
            "top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1),
            "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
            "repetition_penalty": ("above 0", lambda value: 0 < value < float("inf")),
            "seed": ("from 0 to 2^64 - 1", lambda value: 0 <= value < 1 << 64),
        }
        for name, (wanted, is_valid) in limits.items():
            if (value := getattr(self, name)) is not None and not is_valid(value):
                raise ValueError(f"{name} must be {wanted}, got {value}")

    def arguments(self) -> dict[str, Any]:
        """For `generate`. Any option of sampling turns it on."""
        given = {name: value for name, value in vars(self).items() if value is not None and name != "seed"}
        sampling = given.keys() & {"temperature", "top_k", "top_p", "min_p"}
        if self.temperature == 0:
            return {name: given[name] for name in given.keys() - sampling} | {"do_sample": False}
        return given | ({"do_sample": True} if sampling else {})


@dataclass(frozen=True)
class Statistics:
    prompt_tokens: int
    token_seconds: tuple[float, ...]  # the wait for each new token
    compiled: bool
    weight_bytes: int
    kernels: tuple[str, ...]
    device: str

    def __str__(self) -> str:
        # The first token waits for the prompt and the second for the compiler, so the rate is the others'.
        first, *later = self.token_seconds
        compiling = f"; compiling took {later.pop(0):.1f} s" if self.compiled and later else ""
        rate = len(later) / sum(later) if later else 1 / first
        return (
            f"speed:   {rate:.1f} tokens/s over {len(self.token_seconds)} tokens; the first took "
            f"{first:.2f} s after a prompt of {self.prompt_tokens}{compiling}\n"
            f"memory:  {self.weight_bytes / 2**20:,.1f} MiB of weights on {self.device}\n"
            f"kernel:  {', '.join(self.kernels) or 'torch (no layer is quantized)'}"
        )


def encode_prompt(tokenizer: Any, prompt: str, system: str | None = None, chat: bool = True) -> Tensor:
    """Token ids `[1, length]`, through the chat template where the tokenizer has one."""
    if chat and tokenizer.chat_template:
        messages = [{"role": "system", "content": system}] if system is not None else []
        messages.append({"role": "user", "content": prompt})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True).input_ids
    elif system is not None:
        raise ValueError("a system message needs a chat template, and none is in use")
    else:
        ids = tokenizer(prompt).input_ids
    if not ids:
        raise ValueError("the prompt is empty")
    return torch.tensor([ids])


def stream_answer(
    model: PreTrainedModel, tokenizer: Any, ids: Tensor, sampling: Sampling, compile: bool | None = None
) -> Statistics:
    """Print the continuation of `ids` to stdout as it is generated. See `generate` for `compile`."""
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} does not generate text")
    arguments = sampling.arguments() | {"num_beams": 1}  # beams cannot be streamed
    if context := context_length(model):
        if ids.shape[1] >= context:
            raise ValueError(f"the prompt has {ids.shape[1]} tokens, and the model's context is {context}")
        arguments["max_new_tokens"] = min(sampling.max_new_tokens, context - ids.shape[1])
    if int(ids.max()) >= model.get_input_embeddings().weight.shape[0]:  # type: ignore[index]
        raise ValueError(f"the tokenizer gives token {int(ids.max())}, which the model does not have")
    if model.generation_config.pad_token_id is None:
        arguments["pad_token_id"] = tokenizer.pad_token_id or tokenizer.eos_token_id
    if sampling.seed is None:
        torch.seed()
    else:
        torch.manual_seed(sampling.seed)
    ids = ids.to(model.device)
    streamer = _TimedStreamer(tokenizer)
    compile = will_compile(model, arguments, compile)
    generate(model, ids, torch.ones_like(ids), compile=compile, streamer=streamer, **arguments)
    seconds = tuple(later - earlier for earlier, later in pairwise(streamer.times))
    explanation = explain(model)
    kernels = tuple(dict.fromkeys(layer.kernel for layer in explanation.layers if layer.packed))
    return Statistics(ids.shape[1], seconds, compile, explanation.weight_bytes, kernels, str(model.device))


class _TimedStreamer(TextStreamer):
    """`times` has one entry for the prompt, and one for each new token."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

"""When and how `generate` compiles its decoding step."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from transformers import CompileConfig
from transformers.generation import GenerationMode

from quantlinear.hf.cache import TrimmedCache, can_hold
from quantlinear.hf.guards import fingerprint, keep_uncovered

# The time to compile and the time saved on a token both grow with the number of blocks, so the break-even is
# a count of tokens. The CPU's is measured, with nothing in Inductor's cache. The GPU's is an estimate: 1.5 s
# of compiling for each block, against 0.7 ms saved for each block and token.
COMPILE_FROM_TOKENS = {"cpu": 7000, "cuda": 2048}

# At one token a call from Python costs more than the arithmetic around the linear layers, so these cut calls.
_CPU_OPTIONS: dict[str, Any] = {
    "size_asserts": False,
    "alignment_asserts": False,
    "force_pointwise_cat": True,  # the rotary embedding needs no views of its halves
    # Store the residual stream, where each norm would add up earlier blocks in a kernel of its own.
    "realize_reads_threshold": 1,
    "realize_acc_reads_threshold": 2,
    "realize_opcount_threshold": 4,  # and the sines, where each head would compute them again
    "cpp.min_chunk_size": 8192,  # fewer elements are not worth waking a thread for
}
# Known to change with each token. Left to find that out, dynamo would compile twice.
_GROWING_INPUTS = r".*\.progress\.tokens$,.*\['attention_mask'\]"
# These branch on the position's value, which one graph cannot.
_STRETCHED_ROPES = frozenset({"dynamic", "longrope"})
# With these, the caller has chosen a cache, a graph, or a way to decode that is not one token at a time.
_RIVAL_OPTIONS = (
    *("cache", "past_key_values", "cache_implementation", "compile_config", "disable_compile"),
    *("assistant_model", "custom_generate", "inputs_embeds"),
)


def will_compile(model: Any, options: Mapping[str, Any], compile: bool | None) -> bool:
    """Settles `compile=None` for these options of `generate`, and refuses a True that cannot be met."""
    model = without_peft(model)
    pays = options["max_new_tokens"] >= COMPILE_FROM_TOKENS.get(model.device.type, math.inf)
    if not (pays if compile is None else compile):
        return False
    obstacle = _model_obstacle(model) or _options_obstacle(model, options)
    if compile and obstacle:
        raise ValueError(f"cannot compile: {obstacle}")
    return not obstacle


@contextmanager
def compiled_decoding(model: Any, tokens: int) -> Iterator[dict[str, Any]]:
    """The options with which `model.generate`, inside this context, compiles a run of `tokens` in all."""
    model = without_peft(model)
    try:
        # Each adapter, dtype and model has a graph, and running out of them would be an error.
        with torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit):
            if model.device.type == "cpu":
                with torch.compiler.config.patch(dynamic_sources=_GROWING_INPUTS):  # type: ignore[attr-defined]
                    yield _cpu_arguments(model, tokens)
            else:
                yield {"cache_implementation": "static", "compile_config": _config(mode="reduce-overhead")}
    finally:
        # transformers keeps a call that is bound to this model, which a deep copy would go on running.
        # The graph itself stays with dynamo.
        for name in ("_compiled_call", "_last_compile_config"):
            vars(model).pop(name, None)


def without_peft(model: Any) -> Any:
    """The transformers model whose loop runs. Its layers keep their adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def cache_keyword(model: Any) -> str:
    """transformers has renamed it within the versions that we support."""
    parameters = inspect.signature(without_peft(model).forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def _cpu_arguments(model: Any, tokens: int) -> dict[str, Any]:
    cache = TrimmedCache(model.config, tokens)
    backend = _backend_for(fingerprint(model), cache.windows)
    return {
        cache_keyword(model): cache,
        "cache_implementation": None,
        "compile_config": _config(mode=None, backend=backend, options={"guard_filter_fn": keep_uncovered}),
    }


def _config(**settings: Any) -> CompileConfig:
    config = CompileConfig(fullgraph=True, **settings)
    config._compile_all_devices = True  # type: ignore[assignment]
    return config


@functools.cache
def _backend_for(*key: Hashable) -> Callable[..., Any]:
    """Dynamo reuses a graph only with the back end that built it, so this key guards the graph."""
    return lambda graph, inputs, **_: _inductor(graph, inputs)


def _inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs, config_patches=_CPU_OPTIONS)


def _model_obstacle(model: Any) -> str | None:
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or model.device.type == "meta":
        return "the model is spread over several devices or offloaded"
    if not getattr(model, "_can_compile_fullgraph", False):
        return f"transformers cannot compile a {model.config.model_type} model as one graph"
    if not _STRETCHED_ROPES.isdisjoint(_rope_types(model.config.get_text_config())):
        return "the model's rotary embedding changes with the length"
    if model.device.type != "cpu":
        return None
    if model.config.is_encoder_decoder or not can_hold(model.config):
        return f"a {model.config.model_type} model keeps more than a decoder's keys and values"
    if not model.is_backend_compatible():  # such models size their own masks by a static cache's capacity
        return f"a {model.config.model_type} model does not use transformers' attention interface"
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return "Inductor finds no C++ compiler"
    return None


def _rope_types(config: Any) -> list[str | None]:
    """A config has one set of parameters, or one for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [part.get("rope_type") for part in (rope, *rope.values()) if isinstance(part, dict)]


def _options_obstacle(model: Any, options: Mapping[str, Any]) -> str | None:
    for name in _RIVAL_OPTIONS:
        if options.get(name) is not None and options[name] is not False:
            return f"{name} is given"
    config = copy.copy(model.generation_config)
    given = options.get("generation_config")
    for source in (vars(given) if given else {}, options):
        vars(config).update({key: value for key, value in source.items() if value is not None})
    if config.use_cache is False:
        return "use_cache is off"
    if (mode := config.get_generation_mode()) not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return f"{mode.value} has no compiled step"
    return None

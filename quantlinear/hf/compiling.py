"""When and how `generate` compiles its decoding step."""

from typing import Any

from transformers import CompileConfig

# Eager decoding on a GPU waits for Python, and both its cost a token and the time to compile grow with the
# number of blocks, so the break-even is a count of tokens. It is an estimate: about 1.5 s of compiling for
# each block, against 0.7 ms saved for each block and token.
COMPILE_FROM_TOKENS = 2048


def compile_arguments(model: Any, new_tokens: int, compile: bool | None = None) -> dict[str, Any]:
    """Arguments for `model.generate`: a static cache and one Inductor graph, in a CUDA graph on a GPU.

    With `compile=None` they are empty unless compiling is possible and should save time.
    """
    devices = {parameter.device for parameter in model.parameters()}
    on_gpu = all(device.type == "cuda" for device in devices)
    obstacle = None
    if not getattr(model, "_can_compile_fullgraph", False):
        obstacle = f"transformers cannot compile a {model.config.model_type} model as one graph"
    elif len(devices) > 1 or any(device.type == "meta" for device in devices):
        obstacle = "the model is spread over several devices or offloaded"
    if compile and obstacle:
        raise ValueError(f"cannot compile: {obstacle}")
    if compile is None:
        compile = on_gpu and not obstacle and new_tokens >= COMPILE_FROM_TOKENS
    if not compile:
        return {}
    config = CompileConfig(fullgraph=True, mode="reduce-overhead" if on_gpu else "default")
    config._compile_all_devices = True  # type: ignore[assignment]
    return {"cache_implementation": "static", "compile_config": config}

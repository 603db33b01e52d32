"""From the shipped sources to a binary for one GPU: NVRTC, behind a cache on disk."""

import ctypes
import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from quantlinear.kernels.cuda.variants import Kernel

_SHIPPED = Path(__file__).with_name("sources")
SOURCE_FOLDER = _SHIPPED if _SHIPPED.is_dir() else Path(__file__).parents[3] / "csrc" / "cuda"


class Binary(NamedTuple):
    symbol: str
    image: bytes  # machine code: a driver older than NVRTC could not read its PTX


@cache
def sources() -> dict[str, str]:
    paths = sorted(path for path in SOURCE_FOLDER.iterdir() if path.suffix in (".cu", ".cuh"))
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def cache_folder() -> Path:
    chosen = os.environ.get("QUANTLINEAR_CACHE")
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(chosen) if chosen else Path(home, "quantlinear")


def binary(kernel: Kernel, capability: int) -> Binary:
    """The kernel from the cache, or compiled and put there if the cache can be written."""
    key = hashlib.sha256(repr((kernel, _options(capability), version(), sources())).encode()).hexdigest()
    path = cache_folder() / f"{kernel.name}-sm{capability}-{key[:32]}.bin"
    with suppress(OSError):
        digest, _, body = path.read_bytes().partition(b"\n")
        if digest == _digest(body):
            symbol, _, image = body.partition(b"\n")
            return Binary(symbol.decode(), image)
    result = compile_kernel(kernel, capability)
    body = result.symbol.encode() + b"\n" + result.image
    with suppress(OSError):
        # Readers see a whole file or none. Two processes may both compile, and write the same bytes.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(_digest(body) + b"\n" + body)
            draft.replace(path)
    return result


def compile_kernel(kernel: Kernel, capability: int, more_options: Sequence[str] = ()) -> Binary:
    """Compile without the cache."""
    nvrtc, headers = _nvrtc(), sources()
    source = f'#include "{kernel.name}.cu"\nusing namespace ql::cuda;\n'.encode()
    expression, options = str(kernel).encode(), [*_options(capability), *more_options]
    program, size, symbol = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_char_p()
    included = len(headers), _strings(list(headers.values())), _strings(list(headers))
    _call("CreateProgram", ctypes.byref(program), source, b"kernel.cu", *included)

    def fetch(what: str) -> bytes:
        _call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        _call(f"Get{what}", program, buffer)
        return buffer.raw

    try:
        _call("AddNameExpression", program, expression)
        if nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"NVRTC {version()} cannot build {kernel} for sm_{capability}: {log}")
        _call("GetLoweredName", program, expression, ctypes.byref(symbol))
        return Binary((symbol.value or b"").decode(), fetch("CUBIN"))
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@cache
def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("Version", ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@cache
def supported_architectures() -> tuple[int, ...]:
    count = ctypes.c_int()
    _call("GetNumSupportedArchs", ctypes.byref(count))
    architectures = (ctypes.c_int * count.value)()
    _call("GetSupportedArchs", architectures)
    return tuple(architectures)


def architecture(capability: int) -> int:
    """What to compile for. A GPU that is newer than NVRTC runs the code of its major version's first.

    A later minor version may be a Jetson's, such as sm_101, whose code no other GPU runs. If NVRTC knows
    neither, it gets the GPU's own, and refuses it by name.
    """
    usable = (option for option in (capability, capability // 10 * 10) if option in supported_architectures())
    return next(usable, capability)


def _options(capability: int) -> list[str]:
    return [f"--gpu-architecture=sm_{architecture(capability)}", "--std=c++17"]


def _digest(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


def _strings(values: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(values))(*(value.encode() for value in values))


def _call(name: str, *arguments: object) -> None:
    status = getattr(_nvrtc(), f"nvrtc{name}")(*arguments)
    if status:
        raise RuntimeError(f"nvrtc{name} failed: {_nvrtc().nvrtcGetErrorString(status).decode()}")


@cache
def _nvrtc() -> ctypes.CDLL:
    """The NVRTC of torch's CUDA release: from the wheel that torch depends on, or else from the system."""
    name = f"libnvrtc.so.{(torch.version.cuda or '13').split('.')[0]}"
    wheels = find_spec("nvidia")
    folders = wheels.submodule_search_locations or [] if wheels else []
    path = next((path for folder in folders for path in Path(folder).glob(f"*/lib/{name}")), None)
    # NVRTC opens this by name while it compiles, and the wheel's folder is on no search path.
    for builtins in path.parent.glob("libnvrtc-builtins.so.*") if path else ():
        ctypes.CDLL(str(builtins))
    library = ctypes.CDLL(str(path or name))
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library

"""The cache of compiled kernels."""

import subprocess
import sys

import pytest
import torch

from quantlinear.kernels.cuda import compiler, variants
from tests.cuda import tools

KERNEL = variants.finish(torch.float16)


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """The kernels that NVRTC has been given, with an empty cache in `tmp_path`."""
    tools.nvrtc()
    seen, real = [], compiler.compile_kernel
    monkeypatch.setenv("QUANTLINEAR_CACHE", str(tmp_path))
    monkeypatch.setattr(
        compiler, "compile_kernel", lambda *arguments: seen.append(arguments) or real(*arguments)
    )
    return seen


def test_the_key_is_the_content(compiles, monkeypatch):
    first = compiler.binary(KERNEL, 90)
    assert first.image.startswith(b"\x7fELF") and compiler.binary(KERNEL, 90) == first and len(compiles) == 1
    compiler.binary(KERNEL, 80)
    compiler.binary(variants.finish(torch.bfloat16), 90)
    monkeypatch.setitem(compiler.sources(), "ptx.cuh", compiler.sources()["ptx.cuh"] + "\n")
    compiler.binary(KERNEL, 90)
    monkeypatch.setattr(compiler, "version", lambda: "99.0")
    compiler.binary(KERNEL, 90)
    assert len(compiles) == 5


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:-1] + b"?"]
)
def test_a_damaged_file_is_replaced(compiles, tmp_path, damage):
    first = compiler.binary(KERNEL, 90)
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    again = compiler.binary(KERNEL, 90)  # NVRTC does not always give the same bytes twice
    assert again.image.startswith(first.image[:4]) and len(compiles) == 2
    assert compiler.binary(KERNEL, 90) == again and len(compiles) == 2


def test_a_cache_that_cannot_be_written_is_done_without(compiles, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("QUANTLINEAR_CACHE", str(tmp_path / "file" / "cache"))
    assert all(compiler.binary(KERNEL, 90).image.startswith(b"\x7fELF") for _ in range(2))
    assert len(compiles) == 2


def test_two_processes_fill_one_cache(compiles, tmp_path):
    script = (
        "from quantlinear.kernels.cuda import compiler, variants\n"
        "print(flush=True); input()\n"
        "for dtype in variants.HALF_DTYPES: compiler.binary(variants.finish(dtype), 90)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        subprocess.Popen([sys.executable, "-c", script], **pipes) as one,
        subprocess.Popen(one.args, **pipes) as other,
    ):
        assert one.stdout.readline() and other.stdout.readline()
        for process in (one, other):
            process.stdin.write(b"\n")
    assert one.returncode == other.returncode == 0 and len(list(tmp_path.iterdir())) == 2
    assert compiler.binary(KERNEL, 90).image and not compiles


def test_a_failure_to_compile_names_its_cause(compiles):
    with pytest.raises(RuntimeError, match=r"(?s)cannot build finish<kFloat16> for sm_999.*arch"):
        compiler.binary(KERNEL, 999)


def test_a_gpu_newer_than_nvrtc_gets_the_code_of_its_major_version(compiles, monkeypatch):
    assert compiler.architecture(99) == 90 and compiler.binary(KERNEL, 99).image
    monkeypatch.setattr(compiler, "supported_architectures", lambda: (80, 86, 89, 90, 100, 101, 120))
    expected = {80: 80, 88: 80, 89: 89, 100: 100, 103: 100, 110: 110, 121: 120}
    assert {capability: compiler.architecture(capability) for capability in expected} == expected

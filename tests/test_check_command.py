"""`quantlinear check`."""

import re
import sys
from unittest import mock

import pytest
import torch

from quantlinear import check
from quantlinear.cli import main
from quantlinear.kernels import choice, cpu, gpu
from quantlinear.kernels.call import Gpu
from tests.models import tiny_model

ON_CPU = ["check", "--device", "cpu"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(path)
    return str(path)


@pytest.fixture
def one_subject(monkeypatch):
    monkeypatch.setattr(check, "STANDARD_SUBJECTS", check.STANDARD_SUBJECTS[:1])


def test_every_cpu_path_is_checked(capsys):
    assert main(ON_CPU) == 0
    out = capsys.readouterr().out
    assert f"torch {torch.__version__}" in out
    for path in cpu.paths():
        assert len(re.findall(rf"^cpu {path} .*( +\d\.\de[-+]\d\d){{8}}$", out, re.M)) == 7
    assert out.endswith(f"\n{8 * 7 * len(cpu.paths())} checks passed.\n")


def test_a_models_own_layers(folder, capsys):
    assert main([*ON_CPU, folder, "--bits", "2", "--group-size", "16", "--dtype", "bfloat16"]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("cpu ")]
    assert rows and all("int2 g16 zero-point, bfloat16" in row for row in rows)


def test_nothing_to_check_is_an_error(folder, capsys):
    assert main([*ON_CPU, folder]) == 1
    assert "no quantized layers" in capsys.readouterr().err
    assert main([*ON_CPU, "--bits", "2"]) == 1
    assert "need a model" in capsys.readouterr().err
    with mock.patch.object(cpu, "missing_reason", "The kernels were not built."):
        assert main(ON_CPU) == 1
    assert "The kernels were not built.\n0 checks passed." in capsys.readouterr().out


def test_a_mismatch_and_a_crash_are_both_reported(one_subject, monkeypatch, capsys):
    monkeypatch.setattr(check._Op, "dequantize", lambda _, weight, dtype: weight.dequantize(dtype) * 1.1)
    monkeypatch.setattr(check._Op, "backward", mock.Mock(side_effect=RuntimeError("out of registers")))
    assert main(ON_CPU) == 1
    out, paths = capsys.readouterr().out, len(cpu.paths())
    assert len(re.findall(r"FAIL +FAIL 1e-01$", out, re.M)) == paths
    assert "RuntimeError: out of registers" in out
    assert out.endswith(f"{2 * paths} of {8 * paths} checks failed.\n")


def test_gpu_back_ends(monkeypatch):
    """An AMD GPU as far as a CPU can stand in: Triton in its interpreter, and no dense route in 16 bits."""
    pytest.importorskip("triton")
    from tests.triton_backend.interpreter import quick_backend

    dispatcher = gpu.Dispatcher(torch.device("cpu"), Gpu("hip", 94, 304))
    monkeypatch.setattr(check, "_candidates", lambda _, notes: check.gpu_candidates(dispatcher, notes))
    lines = []
    with quick_backend():
        assert check.report(check.STANDARD_SUBJECTS[:1], dispatcher.device, lines.append)
    assert [line.split()[-8:] for line in lines if line.startswith("cpu dense")] == [["-"] * 8]
    assert lines[-1] == "8 checks passed."

    monkeypatch.setitem(sys.modules, choice.BACKENDS["triton"].module, None)
    assert not check.report(check.STANDARD_SUBJECTS[:1], dispatcher.device, lines.append)
    assert any(re.match("cpu triton is not available .* Install the Triton", line) for line in lines)

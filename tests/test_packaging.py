"""An sdist builds a wheel that runs outside the checkout, with a compiler and without."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import sys
# An editable install of the checkout would lend its extension to a wheel that has none.
sys.meta_path = [finder for finder in sys.meta_path if "__editable__" not in finder.__module__]
import torch, quantlinear as ql
layer = ql.QuantLinear(64, 2)
print(ql.__file__, layer(torch.ones(64)).tolist(), ql.kernels.describe(layer.packed, torch.float32))
"""


def build(kind, source, target, **variables):
    program = f"from setuptools import build_meta; build_meta.build_{kind}({str(target)!r})"
    environment = {name: value for name, value in os.environ.items() if name != "QUANTLINEAR_REQUIRE_NATIVE"}
    subprocess.run([sys.executable, "-c", program], cwd=source, env={**environment, **variables}, check=True)
    (archive,) = target.iterdir()
    return archive


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    source = tmp_path_factory.mktemp("checkout") / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    return build("sdist", source, tmp_path_factory.mktemp("sdist"))


def install_and_run(sdist, folder, **variables):
    with tarfile.open(sdist) as archive:
        archive.extractall(folder / "source", filter="data")
    wheel = build("wheel", *(folder / "source").iterdir(), folder / "wheel", **variables)
    site = folder / "site"
    zipfile.ZipFile(wheel).extractall(site)
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=site, check=True, capture_output=True, text=True
    )
    assert result.stdout.startswith(f"{site / 'quantlinear' / '__init__.py'} [0.0, 0.0] ")
    return wheel, site / "quantlinear", result


def test_with_a_compiler(sdist, tmp_path):
    wheel, package, result = install_and_run(sdist, tmp_path)
    assert "abi3" in wheel.name
    assert " row " in result.stdout and "Warning" not in result.stderr
    assert (package / "py.typed").exists()
    cuda_sources = {path.name for path in (ROOT / "csrc" / "cuda").glob("*.cu*")}
    assert {path.name for path in (package / "kernels" / "cuda" / "sources").iterdir()} == cuda_sources


def test_without_a_compiler(sdist, tmp_path):
    _, _, result = install_and_run(sdist, tmp_path, CXX="absent-compiler", CC="absent-compiler")
    assert result.stdout.endswith(" reference\n")
    assert result.stderr.count("FallbackWarning") == 1

"""The tools that tests of the native code need."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CSRC = ROOT / "csrc"
COMPILER = os.environ.get("CXX", "g++")


def require(present, name, skip=True):
    """A user's machine may lack a tool, but CI may not."""
    assert present or not os.environ.get("CI"), f"CI needs {name}"
    if skip and not present:
        pytest.skip(f"needs {name}")
    return present

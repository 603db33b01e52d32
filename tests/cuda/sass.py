"""Compiles with the product's NVRTC, and reads the machine code."""

import re
import subprocess
import tempfile
from pathlib import Path

from tests.cuda import tools

CAPABILITIES = (80, 89, 90, 100, 120)


def _dump(binary, option):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(binary.image)
        return subprocess.run(
            [tools.cuobjdump(), option, path], capture_output=True, text=True, check=True
        ).stdout


def resources(binary):
    """Registers a thread (REG), bytes of stack and spills (STACK, LOCAL) and static shared bytes (SHARED)."""
    return {
        name: int(value)
        for name, value in re.findall(r"(REG|STACK|SHARED|LOCAL):(\d+)", _dump(binary, "-res-usage"))
    }


def instructions(binary):
    """Each instruction's text by its address."""
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", _dump(binary, "-sass"))
    return {int(address, 16): text for address, text in found}


def steady_loop(binary):
    """Every instruction of the innermost loop that holds both the barrier and the tensor-core work."""
    code = instructions(binary)
    branches = ((re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), address) for address, text in code.items())
    loops = (
        [t for a, t in code.items() if int(target[1], 16) <= a <= end] for target, end in branches if target
    )
    return min((loop for loop in loops if count(loop, "HMMA") and count(loop, "BAR")), key=len)


def count(code, opcode):
    return sum(re.match(rf"(@\S+ )?{opcode}\b", text) is not None for text in code)

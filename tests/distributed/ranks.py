"""Run a module's `check_` functions on two real ranks: gloo on loopback, or NCCL where there are two GPUs.

Starting the ranks costs more than all the checks, so a module starts them once.
"""

import json
import os
import socket
import subprocess
import sys
import traceback
from importlib import import_module
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).parents[2]
ON_GPUS = torch.cuda.device_count() >= 2


def torchrun(*arguments, timeout=600):
    """The exit status and the output of two ranks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if not ON_GPUS:
        variables |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, **pipes) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            for rank in psutil.Process(process.pid).children(recursive=True):
                rank.kill()
            output = process.communicate()[0]
    return process.returncode, output


def checks_of(namespace):
    return [name.removeprefix("check_") for name in namespace if name.startswith("check_")]


class Launch:
    """Each check is called with one folder of its own, which both ranks see."""

    def __init__(self, module, folder, names):
        self.folder = folder
        _, self.output = torchrun("-m", __name__, module, folder, *names)

    def assert_passed(self, name):
        for rank in range(2):
            report = self.folder / f"{name}.{rank}.json"
            assert report.exists(), f"rank {rank} did not finish {name}:\n{self.output[-6000:]}"
            failure = json.loads(report.read_text())
            assert failure is None, f"on rank {rank}:\n{failure}"


def main(module, folder, *names):
    for name in names:
        failure, own = None, Path(folder, name)
        own.mkdir(exist_ok=True)
        try:
            getattr(import_module(module), f"check_{name}")(own)
        except BaseException:  # pytest's failures are no Exceptions
            failure = traceback.format_exc()
        Path(folder, f"{name}.{os.environ['RANK']}.json").write_text(json.dumps(failure))
        if failure:
            sys.exit(failure)  # or the other rank would wait for this one in a collective
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

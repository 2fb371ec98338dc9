"""Times a frozen network's first call on a CPU, each in a new process.

    python scripts/time_first_calls.py --networks resnet50 vit-b

`capture` is PyTorch's `aot_eager`, which compiles nothing. `cold` is `optimize` with an empty
cache, which `compile` and `optimize` then find warm. Our times include importing tilewright.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from networks import NETWORKS, USUAL
from torch import nn

MODES = ("capture", "cold", "compile", "optimize", "inductor")


def wrapped(model: nn.Module, mode: str) -> nn.Module:
    if mode == "capture":
        return torch.compile(model, backend="aot_eager")
    if mode == "inductor":
        return torch.compile(model, options={"freezing": True})
    if mode == "compile":
        from tilewright.torch.backend import backend

        return torch.compile(model, backend=backend, options={"freeze": True})
    from tilewright.torch import optimize

    return optimize(model, freeze=True)


@torch.no_grad()
def first_call_seconds(name: str, mode: str) -> float:
    network = NETWORKS[name]
    model, inputs = network.make().eval(), network.inputs(*network.cpu)
    start = time.perf_counter()
    wrapped(model, mode)(*inputs)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    usual = [name for name in USUAL if NETWORKS[name].cpu]
    parser.add_argument("--networks", nargs="+", choices=usual, default=usual)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    options = parser.parse_args()
    for name in options.networks:
        with tempfile.TemporaryDirectory() as folder:
            for owner in ("TILEWRIGHT", "TORCHINDUCTOR"):
                os.environ[f"{owner}_CACHE_DIR"] = f"{folder}/{owner}"
            for mode in options.modes:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds = process.submit(first_call_seconds, name, mode).result()
                print(f"{name} {mode}: {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()

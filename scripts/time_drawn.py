"""Times drawn calls, each through one drawn interface and beside its peer, and lists the worst.

    python scripts/time_drawn.py --count 500

The peer of a function or a layer is eager PyTorch, and that of a PyTorch route is the same
behind Dynamo's guards. For `tw.load` it is ONNX Runtime, and for JAX it is XLA.
Each result is checked against float64.
"""

import argparse
import ctypes
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from drawn_calls import Call, Drawing, drawn
from model_trials import as_onnx, seconds_each
from torch import Tensor, nn

import tilewright as tw
import tilewright.torch
from tilewright.bench.engines import in_onnx_runtime

LEAST_SPEEDUP, SLACK_SECONDS = 0.8, 3e-6
ROUND_SECONDS, PAUSE_SECONDS = 0.01, 0.002
ROUTES = ("compile", "optimize", "load")
ENTRIES = '#include "call.h"\nvoid *entry = tw_call, *size_of = tw_call_workspace_bytes;\n'

Step = Callable[[], Any]


class Model(nn.Module):
    def __init__(self, call: Call, weights: list[Tensor]) -> None:
        super().__init__()
        self.plain, self.weights = call.plain, nn.ParameterList(weights)

    def forward(self, x: Tensor) -> Tensor:
        return self.plain(x, *self.weights)


def interfaces(call: Call, is_usual: bool) -> list[str]:
    """ONNX files, JAX and C are timed only in the usual case, which is float32 on a CPU."""
    is_layer = not call.text.startswith(("conv_backward", "reorder"))
    routes = [x for x in ROUTES if is_layer and (x != "load" or is_usual)]
    in_c = is_usual and call.ours and "attention" not in call.text  # whose entry may take sizes
    others = {"layer": call.layer, "jax": is_usual and call.in_xla, "C": in_c}
    return [*call.ours, *routes, *(name for name, has in others.items() if has)]


def exported(function: Any, arrays: list[Tensor]) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        tw.explain(function.func, *arrays, **function.keywords).export(f"{folder}/call")
        Path(folder, "entries.c").write_text(ENTRIES, "utf-8")
        command = "cc", "-O2", "-shared", "-fPIC", "-fopenmp", "entries.c", "call.o", "-ocall.so"
        subprocess.run(command, cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/call.so")
    result, threads = function(*arrays).zero_(), tw.get_num_threads()
    size_of = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_int).in_dll(library, "size_of")
    held = (
        *arrays,
        result,
        torch.empty(size_of(threads), dtype=torch.uint8),
    )
    pointers, types = [x.data_ptr() for x in held], [ctypes.c_void_p] * len(held)
    entry = ctypes.CFUNCTYPE(ctypes.c_int, *types, ctypes.c_int).in_dll(library, "entry")

    def call() -> Tensor:
        if status := entry(*pointers, threads):
            raise ArithmeticError(f"the export's status is {status}")
        return held[-2]

    return call


def under_jit(call: Call, arrays: list[Tensor]) -> tuple[Step, Step]:
    import jax

    import tilewright.jax

    function: Any = call.ours["function"]
    own = partial(getattr(tilewright.jax, function.func.__name__), **function.keywords)
    given = [jax.numpy.asarray(x.numpy()) for x in arrays]
    ours, theirs = jax.jit(own), jax.jit(call.in_xla)
    return lambda: ours(*given).block_until_ready(), lambda: theirs(*given).block_until_ready()


def sides(call: Call, interface: str, arrays: list[Tensor]) -> tuple[Step, Step]:
    """Ours and the peer's."""
    x, *weights = arrays
    if interface == "layer" and call.layer:
        return partial(call.layer(*weights), x), partial(call.plain, *arrays)
    if interface == "C":
        return exported(call.ours["function"], arrays), partial(call.plain, *arrays)
    if interface == "jax":
        return under_jit(call, arrays)
    if interface not in ROUTES:
        return partial(call.ours[interface], *arrays), partial(call.plain, *arrays)
    torch._dynamo.reset()
    model = Model(call, weights).eval()
    if interface == "load":
        feeds = {"x": x.contiguous().numpy()}
        with tempfile.TemporaryDirectory() as folder:
            path = as_onnx(model, [x], ["x"], folder)
            theirs = in_onnx_runtime(path, feeds, tw.get_num_threads(), is_alone=False)
            return partial(tw.load(path), **feeds), theirs
    if interface == "compile":
        ours = torch.compile(model, backend="tilewright", options={"freeze": True})
    else:
        ours = tilewright.torch.optimize(model, freeze=True)
    return partial(ours, x), partial(torch.compile(model, backend="eager"), x)


def error_of(found: Any, truth: Tensor) -> float:
    return float((torch.as_tensor(found).double() - truth).norm() / truth.norm().clamp(min=1))


@torch.no_grad()
def timed(call: Call, interface: str, device: str, dtype: torch.dtype) -> tuple[float, float]:
    arrays = [torch.empty_like(x, device=device, dtype=dtype).normal_() for x in call.arrays]
    ours, theirs = sides(call, interface, arrays)
    truth = call.plain(*(x.double() for x in arrays))
    limit = max(3 * error_of(call.plain(*arrays), truth), 2e-5)
    if not (error := error_of(ours(), truth)) <= limit:
        raise ArithmeticError(f"the result is off by {error:.2g}")
    theirs()
    wait, pause = (torch.cuda.synchronize, 0) if device == "cuda" else (lambda: None, PAUSE_SECONDS)
    found = seconds_each({"ours": ours, "peer": theirs}, wait, pause, ROUND_SECONDS)
    return found["ours"], found["peer"]


def described(x: Tensor) -> str:
    order = sorted(range(x.ndim), key=lambda axis: -x.stride(axis))
    return "x".join(map(str, x.shape)) + f" {''.join('abcde'[n] for n in order)}" * (
        not x.is_contiguous()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="a call's number is its seed")
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of some calls")
    parser.add_argument("--scale", type=float, default=1, help="of the largest sizes")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    is_usual = (options.device, options.dtype) == ("cpu", "float32")
    speedups, behind, faults = defaultdict[str, list[float]](list), [], 0
    for number in options.only or range(options.first, options.first + options.count):
        call = drawn(draw := Drawing(number), options.scale)
        interface = draw.choice(interfaces(call, is_usual))
        text = f"{number} {interface}: {call.text}, {', '.join(map(described, call.arrays))}"
        try:
            ours, peer = timed(call, interface, options.device, getattr(torch, options.dtype))
        except torch.onnx.OnnxExporterError:
            continue
        except (ArithmeticError, tw.TilewrightError) as error:
            print(f"{text}: {error}", flush=True)
            faults += 1
            continue
        line = f"{peer / ours:.2f} ({ours * 1e6:.1f} us, the peer {peer * 1e6:.1f}) {text}"
        print(line, file=sys.stderr, flush=True)
        speedups[interface].append(peer / ours)
        if ours > peer / LEAST_SPEEDUP + SLACK_SECONDS:
            behind.append(line)
    for interface, own in sorted(speedups.items()):
        print(f"{interface}: {statistics.geometric_mean(own):.2f} of {len(own)} calls")
    print(f"{len(behind)} calls are under {LEAST_SPEEDUP}:", *sorted(behind), sep="\n")
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()

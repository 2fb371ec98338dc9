"""Times a suite in other types, and with a fused epilogue, beside its own plain bfloat16 call.

    python scripts/time_variants.py cuda --family dense

Each column is a speedup, so 1 is level. float16, float8 and int8 are over bfloat16, and the narrow
two write bfloat16; each int8 input has a scale. `fused` adds a bias, a residual and a ReLU, and is
over the plain time plus the residual's bytes at the roofline's rate. TF32 and float32 are over
PyTorch's call in that mode.
"""

import argparse
import statistics
from dataclasses import replace
from functools import partial

import tilewright as tw
from tilewright.bench import reference
from tilewright.bench.arrays import to_float64
from tilewright.bench.calls import Operand, call_for
from tilewright.bench.contract import assert_close
from tilewright.bench.devices import device_for
from tilewright.bench.outcome import Outcome
from tilewright.bench.peers import peers_for
from tilewright.bench.roofline import roofline_for
from tilewright.bench.suite import load_suite
from tilewright.bench.timing import Contender, time_side_by_side
from tilewright.bench.workers import run_in_workers

TYPES = {
    "plain": "bf16",
    "fused": "bf16",
    "float16": "f16",
    "float8": "f8_e4m3:f8_e4m3:bf16",
    "int8": "s8:s8:bf16",
    "tf32": "f32",
    "float32": "f32",
}
COLUMNS = list(TYPES)[1:]
INT8_SCALE = 0.02


def residual(y, skip):
    return tw.relu(y + skip)


def variant_call(target, task, variant):
    call, device = call_for(task), device_for(target)
    arrays = device.random_inputs(call)
    keywords = call.keywords(target, device.dtype_named)
    keywords["precision"] = "tf32" if variant == "tf32" else None
    function = partial(call.operation, **keywords)
    if variant == "fused":
        channels = call.result.shape[-1 if task.case.op == "matmul" else 1]
        extras = (Operand((channels,), call.result.dtype, (1,)), call.result)
        arrays += device.random_inputs(replace(call, inputs=extras))
        plain = function

        def function(x, w, bias, skip):
            return plain(x, w, bias, epilogue=residual, operands=(skip,))

    elif variant == "int8":
        unscaled = function

        def function(*factors):
            return unscaled(*(tw.Quantized(factor, INT8_SCALE) for factor in factors))

    return Contender(function, arrays)


def checked_call(target, task, variant):
    call, contender = call_for(task), variant_call(target, task, variant)
    arrays = contender.arrays
    want = getattr(reference, call.function)(*arrays[:3], **call.geometry)
    if variant == "fused":
        want = (want + to_float64(arrays[3])).clip(0)
    elif variant == "int8":
        want = want * INT8_SCALE**2
    assert_close(contender(), want, coarse_products=variant in ("tf32", "float8"))
    return contender


def compile_ahead(target, job):
    variant_call(target, *job)()
    device_for(target).release_memory()
    return Outcome("ok")


def speedups(target, entry, layout, roofline):
    import torch

    device, ratios, plain = device_for(target), {}, 0.0
    for variant, types in TYPES.items():
        task = entry.task(types, layout)
        call, contenders = call_for(task), [checked_call(target, task, variant)]
        if types == "f32":
            allows = variant == "tf32"
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allows
            contenders.append(peers_for(device, packs=False).contender(task, *contenders[0].arrays))
        ours, *peer = (t.seconds for t in time_side_by_side(contenders, device, call.size_bytes))
        plain = plain or ours
        extra = roofline.floor_seconds(0, call.result.size_bytes) * (variant == "fused")
        ratios[variant] = (peer[0] if peer else plain + extra) / ours
    return plain, ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target")
    parser.add_argument("--suite", default="gpu")
    parser.add_argument("--family", help="with commas between; by default all")
    parser.add_argument("--layout", choices=("first", "last"), default="last")
    options = parser.parse_args()
    target, families = options.target, (options.family or "").split(",")
    entries = [e for e in load_suite(options.suite) if not options.family or e.family in families]
    jobs = [(e.task(t, options.layout), variant) for e in entries for variant, t in TYPES.items()]
    cores = tw.get_num_threads()
    workers = {"jobs": min(cores, 12), "threads": cores, "timeout_seconds": 120}
    for _ in run_in_workers(partial(compile_ahead, target), jobs, **workers):
        pass

    roofline, rows = roofline_for(device_for(target), "bf16"), []
    print(f"{'problem':28}{'plain us':>10}", *(f"{name:>8}" for name in COLUMNS))
    for entry in entries:
        plain, ratios = speedups(target, entry, options.layout, roofline)
        rows.append([ratios[name] for name in COLUMNS])
        print(
            f"{entry.case.name:28}{plain * 1e6:10.1f}", *(f"{x:8.2f}" for x in rows[-1]), flush=True
        )
    means = map(statistics.geometric_mean, zip(*rows, strict=True))
    print(f"{'geometric mean':38}", *(f"{x:8.2f}" for x in means))


if __name__ == "__main__":
    main()

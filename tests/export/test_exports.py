"""Exported kernels, built into programs that have no Python in them."""

import ctypes
import subprocess

import numpy as np
import pytest

import tilewright as tw
from examples.matmul import matmul
from tests.export.models import (
    BAD_POINTER,
    BAD_SIZE,
    LAUNCH_FAILED,
    OK,
    WRONG_MACHINE,
    aligned,
    called,
)
from tests.export.programs import (
    CUDA_MEMORY,
    HOPPER,
    HOST_MEMORY,
    HOSTILE_NAME,
    needed,
    run_program,
)
from tests.export.simulated_gpu import SimulatedGpu
from tests.lang.support import BF16, assert_close, convolved, normal, unwritten, wide
from tilewright import lang
from tilewright.cli import execute
from tilewright.export import cuda
from tilewright.export.c_code import c_term
from tilewright.export.interface import Interface
from tilewright.targets import host_program
from tilewright.targets.cpu.executing import Routines
from tilewright.targets.routines import Assembler

STRICT = ["-std=c11", "-Wall", "-Wextra", "-Werror"]


def emitted_convolution(folder, channels, dtype, *flags):
    """Its arrays as they lie in memory, and its result."""
    problem = f"mb2ic{channels}ih14oc48kh3sh2ph1n{HOSTILE_NAME}"
    assert execute(["emit", problem, *flags, "-o", str(folder / "conv")]) == 0
    x, w = normal(2, 14, 14, channels, dtype=dtype), normal(48, 3, 3, channels, dtype=dtype)
    want = convolved(*wide(x, w.transpose(1, 2, 3, 0)), 2, 1)
    return [x, w, unwritten(2, 7, 7, 48, dtype=dtype)], want


@pytest.mark.parametrize("threading", [[], ["-fopenmp"]], ids=["serial", "openmp"])
def test_a_c_program_gets_the_right_result_and_refusals(tmp_path, threading):
    arrays, want = emitted_convolution(tmp_path, 20, np.float32, "--target", "cpu")
    calls = [
        "array0, array1, array2, workspace, 3",
        "array0, NULL, array2, workspace, 3",
        "(char *)array0 + 1, array1, array2, workspace, 3",
        "array0, array1, array2, workspace, 0",
    ]
    build = [needed("cc"), *STRICT, *threading, "main.c", "conv.o", "-lm"]
    statuses, got = run_program(tmp_path, "conv", arrays, HOST_MEMORY, "3", calls, build)
    assert statuses == [OK, BAD_POINTER, BAD_POINTER, BAD_SIZE]
    assert_close(got, want)


def test_a_kernel_of_the_language_takes_its_sizes_and_floats(tmp_path):
    @lang.kernel(dynamic={"x": (0, 1), "y": (0, 1)})
    def scaled(x, alpha, y):
        ((i, j),) = lang.dims(m=x.shape)
        for tile in lang.tiles(i):
            lang.store(y[j, i][tile], alpha * lang.load(x[i, j][tile]))

    tw.explain(scaled, lang.Array((9, 5)), 1.0, lang.Array((5, 9))).export(tmp_path / "scaled")
    x, y = normal(11, 7), unwritten(7, 11)
    calls = [f"array0, array1, 1.5f, {rows}, 7, workspace, 1" for rows in (11, 0, 2**15 + 1)]
    build = [needed("cc"), *STRICT, "main.c", "scaled.o", "-lm"]
    statuses, got = run_program(tmp_path, "scaled", [x, y], HOST_MEMORY, "11, 7, 1", calls, build)
    assert statuses == [OK, BAD_SIZE, BAD_SIZE]
    assert_close(got, 1.5 * x.T)


def test_a_layer_packs_its_weights_once(tmp_path):
    w, bias, x = normal(48, 20, 3, 3), normal(48), normal(5, 9, 9, 20)
    layer = tw.Conv(w, bias, padding=1, channels_last=True, dynamic=(0,))
    tw.explain(layer, x).export(tmp_path / "conv")
    names = [f"tw_conv{x}" for x in ("", "_pack", "_packed", "_packed_bytes", "_workspace_bytes")]
    (tmp_path / "all.c").write_text(f'#include "conv.h"\nvoid *all[] = {{{", ".join(names)}}};')
    build = [needed("cc"), *STRICT, "-shared", "-fPIC", "all.c", "conv.o", "-lm"]
    subprocess.run(build, cwd=tmp_path, check=True)
    whole, pack, run, *counts = (ctypes.c_void_p * 5).in_dll(ctypes.CDLL(tmp_path / "a.out"), "all")
    packed, workspace = (aligned(b"\xff" * called(count, 5, 1)) for count in counts)
    want = convolved(*wide(x, w.transpose(2, 3, 1, 0)), 1, 1) + bias
    x, w, bias, *results = (aligned(a.tobytes()) for a in (x, w, bias, *unwritten(2, *want.shape)))

    assert called(whole, x, results[0], w, bias, 5, workspace, 1) == OK
    assert called(pack, w, bias, None, workspace, 1) == BAD_POINTER
    assert called(pack, w, bias, packed, workspace, 1) == OK
    w[:] = workspace[:] = 255
    assert called(run, x, results[1], w, bias, 5, aligned(packed), workspace, 1) == OK
    for result in results:
        assert_close(result.view(np.float32).reshape(want.shape), want)


def test_two_exports_link_into_one_shared_library_from_cpp(tmp_path):
    for stem in ("first", "2nd one"):
        assert execute(["emit", "8x8:8x8", "--target", "cpu", "-o", str(tmp_path / stem)]) == 0
    uses = "void *both[] = {(void *)tw_first, (void *)tw_2nd_one};"
    (tmp_path / "both.cpp").write_text(f'#include "first.h"\n#include "2nd one.h"\n{uses}\n')
    build = [needed("c++"), "-shared", "-fPIC", "-Wl,-z,text", "both.cpp", "first.o", "2nd one.o"]
    assert subprocess.run(build, cwd=tmp_path, check=False).returncode == 0


def test_c_computes_every_term_as_the_launcher_does(tmp_path):
    """Both as an expression, and as a routine that the CUDA export's executor runs."""
    terms = [["magic", d] for d in (1, 2, 3, 7, 641, 4096, 2**31 - 1)]
    terms += [[op, a, 4] for op in ("/", "%", "min", "max", "<", "within") for a in (-9, 0, 3, 9)]
    terms += [[op, 6, 3] for op in ("+", "*", "&", "|", "^", "==")]
    terms += [["not", 0], ["select", 0, 1, 2], ["div_magic", 2**31 - 1, ["magic", 7]]]
    assert {term[0] for term in terms} == set(host_program._OPERATORS)
    cases = "".join(f"case {n}: return {c_term(term)};" for n, term in enumerate(terms))
    code = [f"int64_t term(int n) {{ switch (n) {{ {cases} }} return -1; }}", cuda.executor()]
    code += ["int run(int64_t *frame) { return execute(frame); }"]
    (tmp_path / "terms.c").write_text(Interface("t", [], [], []).header([], [], code))
    subprocess.run([needed("cc"), "-shared", "-fPIC", "terms.c"], cwd=tmp_path, check=True)
    library, want = ctypes.CDLL(tmp_path / "a.out"), [host_program.evaluate(x, {}) for x in terms]
    library.term.restype = ctypes.c_int64
    assert [library.term(n) for n in range(len(terms))] == want

    assembler = Assembler(sizes=1, scalars=1)
    terms += [["/", 5, 0], ["%", 5, 0], ["magic", 0]]
    # A size of zero keeps them from being folded.
    varying = ([op, ["+", "zero", first], *rest] for op, first, *rest in terms)
    words = [assembler.term(term, {"zero": assembler.sizes[0]}) for term in varying]
    narrowed = assembler.compute("narrow", assembler.scalars[0])
    assembler.stop_if(assembler.constant(1), 7)
    routines = Routines(assembler, [assembler.take()])
    routines.fill(frame := routines.new_frame(), 0, routines.addresses[0], 0, 0, 0.1)
    assert library.run(frame) == 7
    assert [frame[word] for word in words] == [*want, 0, 5, 0]
    assert frame[narrowed] == np.float32(0.1).view(np.uint32)


def cuda_statuses(folder, arrays, stem):
    calls = [f"{first}, array1, array2, workspace, 0" for first in ("array0", "(char *)array0 + 2")]
    build = [needed("nvcc"), *HOPPER, "main.c", f"{stem}.cu"]
    return run_program(folder, stem, arrays, CUDA_MEMORY, "", calls, build)


def test_cuda_source_builds_and_checks_before_it_launches(tmp_path):
    arrays, _ = emitted_convolution(tmp_path, 64, BF16, "--target", "cuda-sm90", "--dt", "bf16")
    statuses, _ = cuda_statuses(tmp_path, arrays, "conv")
    assert statuses in ([WRONG_MACHINE, BAD_POINTER], [OK, BAD_POINTER])


@pytest.mark.slow
def test_a_cuda_layer_launches_what_its_kernels_ask_for(tmp_path):
    x, w = normal(2, 14, 14, 64, dtype=BF16), normal(48, 64, 3, 3, dtype=BF16)
    layer = tw.Conv(w, stride=2, padding=1, channels_last=True, target="cuda-sm90")
    want = convolved(*wide(x, w.transpose(2, 3, 1, 0)), 2, 1)
    with SimulatedGpu.running(tw.explain(layer, x), tmp_path / "conv") as gpu:
        x, w, *results = map(gpu.placed, (x, w, *unwritten(2, *want.shape, dtype=BF16)))
        packed, workspace = (
            gpu.placed(np.zeros(gpu.call(f"{name}_bytes"), np.uint8))
            for name in ("packed", "workspace")
        )
        assert gpu.call("", x, results[0], w, workspace, 5) == OK
        assert gpu.call("pack", w, packed, workspace, 5) == OK
        assert gpu.call("packed", x, results[1], None, packed, workspace, 5) == OK
        assert {launched.stream for launched in gpu.driver.launched} == {5}
        assert gpu.driver.maps
        gpu.driver.failing.add("LaunchKernelEx")
        assert gpu.call("", x, results[0], w, workspace, 5) == LAUNCH_FAILED
    for result in results:
        assert_close(gpu.fetched(result).view(BF16).reshape(want.shape), want, 5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [64, 54])  # the second is repacked into the workspace
def test_a_cuda_program_gets_the_right_result(tmp_path, channels):
    arrays, want = emitted_convolution(
        tmp_path, channels, BF16, "--target", "cuda-sm90", "--dt", "bf16"
    )
    statuses, got = cuda_statuses(tmp_path, arrays, "conv")
    assert statuses == [OK, BAD_POINTER]
    assert_close(got, want, 5e-3)


@pytest.mark.gpu
def test_a_cuda_program_runs_a_kernel_of_the_language(tmp_path):
    arrays = [normal(300, 200, dtype=BF16), normal(200, 136, dtype=BF16), unwritten(300, 136)]
    tw.explain(matmul, *arrays, target="cuda-sm90").export(tmp_path / "matmul.cu")
    statuses, got = cuda_statuses(tmp_path, arrays, "matmul")
    assert statuses == [OK, BAD_POINTER]
    assert_close(got, np.matmul(*wide(*arrays[:2])))


@pytest.mark.parametrize("target", ["cpu", "cuda-sm80", "xe-pvc"])
def test_a_name_stays_in_its_comment(tmp_path, target):
    plan = tw.explain(tw.matmul, normal(8, 8), normal(8, 8), target=target)
    paths = plan.export(tmp_path / "k", f"{HOSTILE_NAME}\nalert(2)\r\u2028alert(3)\\")
    for path in (path for path in paths if path.suffix != ".o"):
        (line,) = (line for line in path.read_text().splitlines() if "alert" in line)
        assert line.startswith('// "')
        assert line.endswith('"')
        assert "export format 1." in path.read_text()


def test_a_refused_export_leaves_the_old_files(tmp_path):
    plan = tw.explain(tw.matmul, normal(8, 8), normal(8, 8))
    (tmp_path / "k.h").write_text("old")
    (tmp_path / "k.o").mkdir()
    with pytest.raises(tw.ArgumentError, match=r"cannot write .*k\.o"):
        plan.export(tmp_path / "k")
    with pytest.raises(tw.ArgumentError, match="is a folder"):
        plan.export(tmp_path)
    with pytest.raises(tw.ArgumentError, match="interpreter"):
        tw.explain(tw.matmul, normal(8, 8), normal(8, 8), target="xe-sim").export(tmp_path / "k")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["k.h", "k.o"]
    assert (tmp_path / "k.h").read_text() == "old"

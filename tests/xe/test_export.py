"""An exported OpenCL kernel, launched by its own header's C."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.export.programs import needed
from tests.lang.support import assert_close, convolved, normal, unwritten, wide
from tilewright.targets.xe import devices

WRAPPER = """\
#include "conv.h"
size_t room(void) { return tw_conv_workspace_bytes(); }
int call(void **handles) {
  return tw_conv(handles[0], handles[1], handles[2], 0.5f, handles[3], handles[4], handles[5]);
}
"""
PACKING = """\
#include "conv.h"
size_t room(int packed) { return packed ? tw_conv_packed_bytes() : tw_conv_workspace_bytes(); }
int call(void **at) {
  return tw_conv_pack(at[2], at[3], at[4], at[5], at[6]) ||
      tw_conv_packed(at[0], at[1], NULL, at[3], at[4], at[5], at[6]);
}
"""


def built(folder, wrapper):
    # A runtime from conda keeps its headers under the prefix that its vendor files are in.
    prefix = Path(os.environ.get("OCL_ICD_VENDORS", "/usr/etc/OpenCL/vendors")).parents[2]
    if not (prefix / "include/CL/cl.h").exists():
        pytest.skip("needs the OpenCL headers")
    (folder / "wrapper.c").write_text(wrapper)
    flags = ["-Wall", "-Werror", "-DCL_TARGET_OPENCL_VERSION=300", f"-I{prefix}/include"]
    build = [needed("cc"), "-shared", "-fPIC", *flags, "wrapper.c", f"-L{prefix}/lib", "-lOpenCL"]
    subprocess.run(build, cwd=folder, check=True)
    return ctypes.CDLL(folder / "a.out")


def test_the_header_launches_every_kernel(queue, tmp_path):
    cl = pytest.importorskip("pyopencl")
    x, w = normal(2, 9, 9, 32, dtype=np.float16), normal(32, 32, 3, 3, dtype=np.float16)
    y = unwritten(2, 9, 9, 32)
    keywords = {"padding": 1, "channels_last": True, "out": y, "epilogue": lambda y: y * 0.5}
    tw.explain(tw.conv, x, w, target="xe", **keywords).export(tmp_path / "conv")
    library = built(tmp_path, WRAPPER)

    arrays = (x, w, y, np.zeros(1 + library.room(), np.uint8))
    buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=a) for a in arrays]
    program = devices.build((tmp_path / "conv.cl").read_text(), queue)
    handles = (ctypes.c_void_p * 6)(*(each.int_ptr for each in (*buffers, program, queue)))
    assert library.call(handles) == 0
    cl.enqueue_copy(queue, y, buffers[2])
    assert_close(y, 0.5 * convolved(*wide(x, w.transpose(2, 3, 1, 0)), 1, 1))
    handles[0] = None
    assert library.call(handles) == 1


@pytest.mark.slow
def test_a_layer_packs_its_weights_once(queue, tmp_path):
    cl = pytest.importorskip("pyopencl")
    x, w = normal(2, 9, 9, 32, dtype=np.float16), normal(32, 32, 3, 3, dtype=np.float16)
    layer = tw.Conv(w, padding=1, channels_last=True, out_dtype="float32", target="xe")
    tw.explain(layer, x).export(tmp_path / "conv")
    library, y = built(tmp_path, PACKING), unwritten(2, 9, 9, 32)
    arrays = (x, y, w, np.zeros(library.room(1), np.uint8), np.zeros(1 + library.room(0), np.uint8))
    buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=a) for a in arrays]
    program = devices.build((tmp_path / "conv.cl").read_text(), queue)
    assert (
        library.call((ctypes.c_void_p * 7)(*(x.int_ptr for x in (*buffers, program, queue)))) == 0
    )
    cl.enqueue_copy(queue, y, buffers[1])
    assert_close(y, convolved(*wide(x, w.transpose(2, 3, 1, 0)), 1, 1))

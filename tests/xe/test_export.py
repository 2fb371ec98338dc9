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


def test_the_header_launches_every_kernel(queue, tmp_path):
    cl = pytest.importorskip("pyopencl")
    # A runtime from conda keeps its headers under the prefix that its vendor files are in.
    prefix = Path(os.environ.get("OCL_ICD_VENDORS", "/usr/etc/OpenCL/vendors")).parents[2]
    if not (prefix / "include/CL/cl.h").exists():
        pytest.skip("needs the OpenCL headers")
    x, w = normal(2, 9, 9, 32, dtype=np.float16), normal(32, 32, 3, 3, dtype=np.float16)
    y = unwritten(2, 9, 9, 32)
    keywords = {"padding": 1, "channels_last": True, "out": y, "epilogue": lambda y: y * 0.5}
    tw.explain(tw.conv, x, w, target="xe", **keywords).export(tmp_path / "conv")
    (tmp_path / "wrapper.c").write_text(WRAPPER)
    flags = ["-Wall", "-Werror", "-DCL_TARGET_OPENCL_VERSION=300", f"-I{prefix}/include"]
    build = [needed("cc"), "-shared", "-fPIC", *flags, "wrapper.c", f"-L{prefix}/lib", "-lOpenCL"]
    subprocess.run(build, cwd=tmp_path, check=True)
    library = ctypes.CDLL(tmp_path / "a.out")

    arrays = (x, w, y, np.zeros(1 + library.room(), np.uint8))
    buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=a) for a in arrays]
    program = devices.build((tmp_path / "conv.cl").read_text(), queue)
    handles = (ctypes.c_void_p * 6)(*(each.int_ptr for each in (*buffers, program, queue)))
    assert library.call(handles) == 0
    cl.enqueue_copy(queue, y, buffers[2])
    assert_close(y, 0.5 * convolved(*wide(x, w.transpose(2, 3, 1, 0)), 1, 1))
    handles[0] = None
    assert library.call(handles) == 1

"""The manual's steps for a new kernel work: its folder is found, chosen and right."""

import re
import subprocess
import sys

from tests.docs.test_pages import ROOT, blocks

PAGE = ROOT / "docs/extending.md"
USE = """
import sys
import numpy as np
import tilewright as tw
import tilewright.schedules.generic

tilewright.schedules.generic.__path__.append(sys.argv[1])
rng = np.random.default_rng(0)
x, scales = rng.standard_normal((1, 320), np.float32), rng.random((10, 75), np.float32)
codes = rng.integers(-128, 128, (320, 75), np.int8)
w = tw.Quantized(codes, scales, group_size=32)
want = np.maximum(x.astype(float) @ (codes * scales.repeat(32, 0).astype(float)), 0)
for target in ("cpu", "interpreter", "xe-sim"):
    plan = tw.explain(tw.matmul, x, w, epilogue=tw.relu, target=target)
    got = tw.matmul(x, w, epilogue=tw.relu, target=target)
    print(plan.schedule, len(plan.resources), abs(got - want).max() < 1e-5 * want.max())
"""


def test_a_new_fused_kernel_is_one_folder(tmp_path, monkeypatch):
    files = {re.match(r"# schedules/generic/(\S+)", x)[1]: x for x in blocks(PAGE, "py")}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path.with_name("cache-with-gemv")))
    command = [sys.executable, "-c", USE, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == ["gemv 1 True"] * 3, done.stderr

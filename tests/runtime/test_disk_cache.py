"""The disk cache: hits, what belongs in a key, and folders and entries that have gone bad."""

import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw, laid_out
from tilewright.bench import reference
from tilewright.bench.contract import assert_close
from tilewright.cli import execute
from tilewright.runtime import disk, stored_builds
from tilewright.targets.cpu.target import CpuTarget

A, B = draw((3, 5)), draw((5, 4))
KEY = "a" * 64
PROCESS = """
import json, sys, numpy as np, tilewright as tw
layer = tw.Conv(np.ones((8, 3, 3), "f4"), stride=2, epilogue=lambda y: y * 0.5, dynamic=(0, 2))
y = layer(np.ones((2, 3, 11), "f4"))
print(json.dumps([*tw.cache_info()[:2], float(y.sum()), list(sys.modules)]))
"""

pytestmark = pytest.mark.usefixtures("restart")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


def entries(folder):
    return sorted(folder.glob("kernels/*/*"))


def compiles(function, *arguments, **keywords):
    before = tw.cache_info().compiled
    function(*arguments, **keywords)
    return tw.cache_info().compiled > before


def test_a_second_process_neither_compiles_nor_imports_the_compiler():
    first, second = (
        json.loads(subprocess.check_output([sys.executable, "-c", PROCESS])) for _ in range(2)
    )
    assert first[0] > 0
    assert (first[:3], second[:3]) == ([first[0], 0, 360], [0, first[0], 360])
    compiler = ("schedules", "builder", "passes", "targets.cpu.emitter")
    assert not [name for name in second[3] if name.removeprefix("tilewright.").startswith(compiler)]


@pytest.mark.gpu
def test_a_cubin_from_the_disk_gives_the_same_bits(restart):
    import torch

    x, w = (
        torch.randn(shape, device="cuda").bfloat16().to(memory_format=torch.channels_last)
        for shape in ((4, 64, 15, 15), (64, 64, 3, 3))
    )
    want = tw.conv(x, w, stride=2, padding=1)
    assert_close(want, reference.conv(x, w, stride=2, padding=1))
    restart()
    assert not compiles(tw.conv, x, w, stride=2, padding=1)
    assert tw.conv(x.clone(), w.clone(), stride=2, padding=1).equal(want)


@pytest.mark.parametrize(
    "other",
    [
        lambda: tw.matmul(A, B, epilogue=tw.relu),
        lambda: tw.matmul(A, B, out_dtype="float16"),
        lambda: tw.matmul(laid_out(A, "transposed"), B),
        lambda: tw.Matmul(B)(A),
    ],
)
def test_another_problem_is_another_entry(other, restart):
    tw.matmul(A, B)
    restart()
    assert compiles(other)
    assert not compiles(tw.matmul, A, B)


def test_other_source_or_another_compiler_misses(restart, monkeypatch):
    tw.matmul(A, B)
    restart()
    monkeypatch.setattr(stored_builds, "_source_digest", lambda: b"a later release")
    assert compiles(tw.matmul, A, B)
    restart()
    monkeypatch.setattr(CpuTarget, "toolchain", "a later LLVM")
    assert compiles(tw.matmul, A, B)


def test_a_target_object_stays_off_the_disk(cache_folder):
    assert_close(tw.matmul(A, B, target=CpuTarget()), reference.matmul(A, B))
    assert not cache_folder.exists()


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]]
)
def test_a_damaged_entry_is_rebuilt(damage, cache_folder, restart):
    want = tw.matmul(A, B)
    (entry,) = entries(cache_folder)
    entry.write_bytes(damage(entry.read_bytes()))
    restart()
    assert compiles(tw.matmul, A, B)
    restart()
    assert not compiles(tw.matmul, A, B)
    assert np.array_equal(tw.matmul(A, B), want)


def test_an_entry_under_another_key_is_not_read(cache_folder):
    disk.write(KEY, b"code")
    (entry,) = entries(cache_folder)
    entry.rename(entry.with_stem(KEY[:-1] + "b"))
    assert disk.read(KEY[:-1] + "b") is None


@posix_only
def test_entries_are_private_and_others_are_not_trusted(cache_folder):
    disk.write(KEY, b"code")
    assert not any(path.stat().st_mode & 0o077 for path in (cache_folder, *cache_folder.rglob("*")))
    assert disk.read(KEY) == b"code"
    entries(cache_folder)[0].chmod(0o666)
    assert disk.read(KEY) is None


def test_a_folder_that_cannot_be_written_costs_one_warning(cache_folder):
    cache_folder.write_text("a file in the way")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for a in (A, A[:2]):
            assert_close(tw.matmul(a, B), reference.matmul(a, B))
    assert [str(cache_folder) in str(warning.message) for warning in caught] == [True]


def test_the_least_recently_used_entries_make_room(cache_folder, monkeypatch):
    monkeypatch.setattr(disk, "LIMIT_BYTES", 16 * 3500)
    keys = [f"a{number}" for number in range(4)]
    for age, key in enumerate(keys[:3]):
        disk.write(key, bytes(1000))
        os.utime(entries(cache_folder)[-1], (age, age))
    disk.read(keys[0])
    disk.write(keys[3], bytes(1000))
    assert [disk.read(key) is not None for key in keys] == [True, False, True, True]


def test_a_reader_sees_whole_entries_while_others_write(cache_folder):
    versions = [bytes([number]) * 100_000 for number in range(4)]

    def write_and_read(contents):
        disk.write(KEY, contents)
        return disk.read(KEY)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, versions * 10)) <= set(versions)
    assert len(entries(cache_folder)) == 1


def test_the_command_clears_kernels_but_not_tuning(cache_folder, capsys):
    tw.tune(tw.matmul, A, B, candidates=1)
    tw.matmul(A, B)

    def counts(*flags):
        assert execute(["cache", *flags]) == 0
        return [int(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:]]

    assert [counts(), counts("--clear"), counts("--clear-tuning")] == [[1, 1], [0, 1], [0, 0]]
    assert not entries(cache_folder)

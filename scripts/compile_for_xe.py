"""Compiles a suite with Intel's offline compiler, and reports what it made of each problem.

    python scripts/compile_for_xe.py [--ocloc PATH] [--devices pvc,bmg,dg2] [--layout last]

Needs no GPU. Exits 1 if a kernel spills, or if a dense channels-last layer or an aligned matmul
does not feed DPAS by 2D messages alone on a device that has them.
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import tilewright as tw
from tilewright.bench.calls import call_for
from tilewright.bench.suite import Entry, load_suite
from tilewright.problems.tasks import Task, parse_layouts
from tilewright.targets.xe.emitter import GPU_OPTIONS
from tilewright.targets.xe.table import BMG, DG2, PVC

TABLES = {"pvc": PVC, "bmg": BMG, "dg2": DG2}
ROW = "{:<24} {:<6} {:<6} {:>7} {:>7} {:>7} {:>8} {:>8} {:>4} {:>9} {:>6}  {}"
HEADINGS = ("problem", "device", "layout", "kernels", "2D load", "1D load", "prefetch", "2D store")
MESSAGE = re.compile(r"send\.\w+ \(\S+\)\s+(\S+).*; (load|store)(_\w+)?\.(?:ugm|slm)\.(\w+)")


@dataclass(frozen=True)
class Report:
    """Loads, prefetches and DPAS are counted in the main loop, and the rest over all kernels."""

    kernels: int
    loop: Counter[str]
    stores_2d: int
    registers: int
    spill_bytes: int

    @property
    def is_fed_by_2d(self) -> bool:
        """`b` comes packed or transposed, and `a` plain."""
        loop = self.loop
        return bool(loop["dpas"] and loop["2D a"] and loop["2D b"] and not loop["1D load"])


def kind_of(instruction: str) -> str:
    """`instruction` is a line of the disassembly, whose comment decodes a message."""
    if re.search(r"\bdpas\.", instruction):
        return "dpas"
    message = MESSAGE.search(instruction)
    if message is None:
        return "other"
    destination, action, form, data = message.groups()
    if action == "store":
        return "2D store" if form == "_block2d" else "1D store"
    if destination.startswith("null"):
        return "prefetch"
    if form == "_block2d":
        return "2D b" if data.endswith(("v", "t")) else "2D a"
    return "1D load"


def main_loop(assembly: str) -> Counter[str]:
    """The instructions from the label that a jump goes back to, around the first DPAS."""
    lines = assembly.splitlines()
    kinds = list(map(kind_of, lines))
    if "dpas" not in kinds:
        return Counter()
    first = kinds.index("dpas")
    labels = {line.strip()[:-1]: at for at, line in enumerate(lines) if re.match(r"L\d+:", line)}
    loops = [
        (labels[label], at)
        for at, line in enumerate(lines)
        for label in re.findall(r"\bL\d+\b(?!:)", line)
        if labels.get(label, at) < first < at
    ]
    start = min((start for start, _ in loops), default=0)
    return Counter(kinds[start : max((end for _, end in loops), default=len(lines))])


def compile_source(ocloc: str, source: str, device: str) -> Report:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "k.cl").write_text(source, encoding="utf-8")
        for arguments in (
            ["compile", "-file", "k.cl", "-options", " ".join(GPU_OPTIONS), "-output_no_suffix"],
            ["disasm", "-file", "k.bin", "-dump", "."],
        ):
            command = [ocloc, *arguments, "-device", device]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode:
                sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
        info = (folder / ".ze_info").read_text()
        kernels = [path.read_text() for path in folder.glob(".text.*.asm")]
    everything = Counter(kind_of(line) for kernel in kernels for line in kernel.splitlines())
    used = [int(n) for kernel in kernels for n in re.findall(r"\br(\d+)\b", kernel)]
    return Report(
        len(kernels),
        sum(map(main_loop, kernels), Counter()),
        everything["2D store"],
        len(set(used)),
        sum(map(int, re.findall(r"(?:spill|private)_size:\s*(\d+)", info))),
    )


def source_of(task: Task, device: str) -> str:
    call = call_for(task)
    arguments, keywords = call.on_placeholders(f"xe-{device}")
    keywords.pop("out", None)
    return tw.explain(call.operation, *arguments, **keywords).source


def must_be_fed_by_2d(entry: Entry, task: Task, device: str) -> bool:
    rules = TABLES[device].block_2d
    if rules is None or task.types not in ("bf16", "f16"):
        return False
    if entry.case.op != "matmul":
        return entry.family == "dense" and task.layout == "last"
    row_bytes = [2 * size for size in entry.case.w_shape[-2:]]
    return all(size % rules.base_alignment == 0 for size in row_bytes)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ocloc", default="ocloc", help="the compiler, if it is not on PATH")
    parser.add_argument("--devices", default=",".join(TABLES))
    parser.add_argument("--layout", default="both", choices=("first", "last", "both"))
    parser.add_argument("--suite", default="gpu", help="gpu, cpu, attention, or a JSON-lines file")
    parser.add_argument(
        "--name", default="*", help="only problems with this name, such as 'resnet*'"
    )
    parser.add_argument("--dt", default="bf16")
    arguments = parser.parse_args()
    if unknown := set(arguments.devices.split(",")) - set(TABLES):
        parser.error(f"unknown device {unknown.pop()}; use {', '.join(TABLES)}")
    found = shutil.which(arguments.ocloc)
    if found is None:
        parser.error("ocloc was not found: install intel-ocloc, or give --ocloc")
    arguments.ocloc = str(Path(found).absolute())
    return arguments


def main() -> int:
    arguments = parse_arguments()
    entries = [e for e in load_suite(arguments.suite) if fnmatchcase(e.case.name, arguments.name)]
    print(ROW.format(*HEADINGS, "DPAS", "registers", "spill", "").rstrip())
    compiled = failed = 0
    for entry in entries:
        for device in arguments.devices.split(","):
            for layout in parse_layouts(arguments.layout):
                task = Task(entry.case, types=arguments.dt, layout=layout)
                report = compile_source(arguments.ocloc, source_of(task, device), device)
                faults = ["SPILLS"] * bool(report.spill_bytes)
                if must_be_fed_by_2d(entry, task, device) and not report.is_fed_by_2d:
                    faults.append("NOT FED BY 2D")
                if entry.case.op == "attention" and not report.loop["dpas"]:
                    faults.append("NO DPAS")
                loop = report.loop
                messages = (loop["2D a"] + loop["2D b"], loop["1D load"], loop["prefetch"])
                rest = (report.stores_2d, loop["dpas"], report.registers, report.spill_bytes)
                row = (entry.case.name, device, layout, report.kernels, *messages, *rest)
                print(ROW.format(*row, ", ".join(faults)).rstrip(), flush=True)
                compiled, failed = compiled + 1, failed + bool(faults)
    print(f"{compiled} compiled, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())

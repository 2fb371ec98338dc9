"""Shows which of the suites' kernels differ between two commits. It needs no device.

    python scripts/diff_kernels.py HEAD~1                  # against the working tree
    python scripts/diff_kernels.py v1 v2 --target cpu-amx:bf16 --dir bwd_w --every 4

The emitted source is compared with its generated names numbered in order of appearance, so a
rename changes nothing. Sources stay in `--folder`, for `diff`, and a commit's are emitted once.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGETS = ("cuda-sm90:bf16", "cuda-sm80:bf16", "xe-pvc:bf16", "cpu-avx512:f32", "cpu-amx:bf16")
_GENERATED_NAME = re.compile(r'%"[^"]*"|\b[A-Za-z_]\w*_\d+(?=\b|_)')


def canonical(source: str) -> str:
    numbers: dict[str, int] = {}
    return _GENERATED_NAME.sub(lambda name: f"v{numbers.setdefault(name[0], len(numbers))}", source)


def emit(options: argparse.Namespace, folder: Path) -> None:
    """Runs with one side's package on its path, and prints the name of each source's file."""
    import tilewright as tw
    from tilewright.bench.calls import call_for
    from tilewright.bench.suite import load_suite
    from tilewright.problems.tasks import Task
    from tilewright.runtime.arrays import Placeholder

    for target, types in (each.split(":") for each in options.target or TARGETS):
        entries = load_suite(options.suite or ("cpu" if target.startswith("cpu") else "gpu"))
        tasks = [
            (entry.case.name, Task(entry.case, direction, types, layout))
            for entry in entries
            for direction in options.dir.split(",")
            for layout in ("last", "first")
            if direction == "fwd" or entry.case.op != "matmul"
        ]
        for name, task in tasks[:: options.every]:
            path = folder / f"{target}-{types}-{name}-{task.direction}-{task.layout}"
            if options.emit.name == "tree" or not path.exists():
                call = call_for(task)
                arrays = [Placeholder(x.shape, x.dtype, x.strides) for x in call.inputs]
                keywords = call.keywords(target, str)
                if call.needs_out:
                    result = call.result
                    keywords["out"] = Placeholder(result.shape, result.dtype, result.strides)
                plan = tw.explain(call.operation, *call.arguments(arrays), **keywords)
                path.write_text(canonical(plan.source))
            print(path.name)


def start(commit: str | None, folder: Path) -> tuple[Path, subprocess.Popen[str]]:
    name = "tree"
    if commit:
        name = subprocess.check_output(["git", "rev-parse", commit], cwd=ROOT, text=True).strip()
    (own := folder / name).mkdir(parents=True, exist_ok=True)
    if commit and not (own / "src").exists():
        archive = subprocess.check_output(["git", "archive", name, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", own], input=archive, check=True)
    environment = os.environ | {"PYTHONPATH": str((own if commit else ROOT) / "src")}
    command = [sys.executable, *sys.argv, "--emit", str(own)]
    return own, subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", help="by default, the working tree")
    parser.add_argument("--target", action="append", help=f"and its types, as in {TARGETS[0]}")
    parser.add_argument("--dir", default="fwd,bwd_d,bwd_w")
    parser.add_argument("--suite", help="a file of problems, in place of each target's suite")
    parser.add_argument("--every", type=int, default=1, help="take only every so many problems")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()) / "kernels")
    parser.add_argument("--emit", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.emit:
        emit(options, options.emit)
        return
    (old, first), (new, second) = (start(c, options.folder) for c in (options.old, options.new))
    names = [process.communicate()[0].split() for process in (first, second)][-1]
    if first.returncode or second.returncode:
        sys.exit(2)
    changed = [name for name in names if (old / name).read_text() != (new / name).read_text()]
    for name in changed:
        before, after = (len((side / name).read_text().splitlines()) for side in (old, new))
        print(f"{name}: {before} lines, now {after}")
    print(f"{len(changed)} of {len(names)} differ between {old} and {new}")
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()

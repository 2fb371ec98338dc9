"""The README and the docs: their examples run, their links lead somewhere, their table is true."""

import re
import shlex
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.cli import execute
from tilewright.runtime.arrays import Placeholder
from tilewright.targets.xe.devices import default_queue

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SIZE = 1024


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text_of(page), re.DOTALL | re.MULTILINE)


def taken_for_granted(page):
    """The names in the examples of a page that shows calls, and not whole programs."""
    x, w = np.ones((1, 1, 3, 3), np.float32), np.ones((1, 1, 1, 1), np.float32)
    names = {"tw": tw, "x": x, "w": w, "a": x[0, 0], "b": x[0, 0], "layer": tw.Conv(w)}
    if "pyopencl" in "".join(blocks(page, "python")):
        pytest.importorskip("pyopencl.array")
        try:
            names |= {"pyopencl": sys.modules["pyopencl"], "queue": default_queue()}
        except tw.DeviceError as error:
            pytest.skip(str(error))
    return names


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_examples_run(page, subtests, monkeypatch):
    monkeypatch.setattr(tw, "tune", partial(tw.tune, candidates=2))  # a whole search is slow
    names = {} if "import tilewright" in text_of(page) else taken_for_granted(page)
    for number, source in enumerate(blocks(page, "python"), 1):
        with subtests.test(example=number):
            for framework in re.findall(r"import (torch|jax)", source):
                pytest.importorskip(framework)
            exec(compile(source, f"{page.name}, example {number}", "exec"), names)


@pytest.mark.parametrize("line", "".join(blocks(ROOT / "docs/commands.md", "sh")).splitlines())
def test_the_example_commands_succeed(line):
    assert execute(shlex.split(line)[1:]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)$", text_of(linked).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def what_runs_where():
    section = text_of(ROOT / "docs/operations.md").split("### What runs where")[1].split("\n#")[0]
    lines = [line.replace("`", "") for line in section.splitlines() if line.startswith("|")]
    (_, *targets), _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in lines)
    return [
        (inputs, target, cell)
        for inputs, *cells in rows
        for target, cell in zip(targets, cells, strict=True)
    ]


def matrix(kind):
    values = Placeholder((SIZE, SIZE), kind.removeprefix("quantised "))
    return tw.Quantized(values, 0.5) if kind.startswith("quantised") else values


@pytest.mark.parametrize(("inputs", "target", "stated"), what_runs_where())
def test_the_table_of_what_runs_where_is_true(inputs, target, stated):
    kinds, _, precision = inputs.partition(", precision=")
    first, _, second = kinds.partition(" x ")
    keywords = {"target": target, "precision": precision.strip('"') or None}
    plan = str(tw.explain(tw.matmul, matrix(first), matrix(second or first), **keywords))
    if found := re.search(r"multiply .*: (\w+)\.(?:\w+\.)?([a-z]+\d+(?:m\d)?)\S* by", plan):
        family, type_ = found[1], found[2].replace("i8", "s8")  # Intel's spelling
    else:  # a schedule with no multiply instruction works in the sum's type
        family, type_ = "fma", re.search(r"contraction of \w+ into (\w+)", plan)[1]
    assert f"{family} {type_}" == stated

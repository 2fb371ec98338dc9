"""The manual builds as a site, and its pages on kernels and exports show code that works."""

import inspect
import re
import shlex
import subprocess
import sys

import pytest

import tilewright as tw
from examples.attention import attention
from examples.convolution import convolution
from examples.gather import gather
from examples.matmul import matmul, product
from examples.mlp import mlp
from examples.pooled_convolution import pooled_convolution
from tests.docs.test_pages import PAGES, ROOT, blocks, text_of
from tests.export.programs import needed
from tilewright import lang
from tilewright.cli import execute


@pytest.mark.parametrize(
    "function", [product, matmul, convolution, pooled_convolution, mlp, attention]
)
def test_the_tutorials_show_the_examples_as_they_are(function):
    assert inspect.getsource(function) in text_of(ROOT / "docs/kernels.md")


def test_the_page_on_indices_shows_its_example_as_it_is():
    assert inspect.getsource(gather) in text_of(ROOT / "docs/indices.md")


def test_the_commands_write_what_the_c_example_includes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    explaining, exporting = ROOT / "docs/explain.md", ROOT / "docs/export.md"
    for line in "".join(blocks(explaining, "sh") + blocks(exporting, "sh")).splitlines():
        assert execute(shlex.split(line)[1:]) == 0
    (tmp_path / "main.c").write_text("".join(blocks(exporting, "c")))
    subprocess.run([needed("cc"), "-Wall", "-Werror", "-c", "main.c"], check=True)
    assert {"plan.html", "conv.o", "product.cu"} <= {path.name for path in tmp_path.iterdir()}


def test_every_page_is_in_the_menu_and_in_the_readme():
    for page in PAGES[1:]:
        assert f": {page.name}\n" in text_of(ROOT / "mkdocs.yml")
        assert f"(docs/{page.name})" in text_of(ROOT / "README.md")


def test_the_site_builds_with_every_public_name_in_its_reference(tmp_path):
    pytest.importorskip("mkdocstrings")
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--quiet", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    anchors = set(re.findall(r'id="([\w.]+)"', text_of(tmp_path / "reference.html")))
    assert {
        f"{module.__name__}.{name}" for module in (tw, lang) for name in module.__all__
    } <= anchors
    assert text_of(tmp_path / "examples/matmul.py.txt") == text_of(ROOT / "examples/matmul.py")

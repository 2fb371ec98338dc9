"""The explanation: its text, its advice, its pictures, and its page in a browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import tilewright as tw
from tests.export.programs import HOSTILE_NAME
from tilewright.cli import execute
from tilewright.runtime.arrays import Placeholder, dense_strides

LAST = (0, 2, 3, 1)
# Added to a copy of the page, to report what the browser made of it.
PROBE = """<script>document.body.textContent = JSON.stringify({
  title: document.querySelector("h1").textContent,
  scripts: document.scripts.length,
  fetched: performance.getEntriesByType("resource").length,
  paper: getComputedStyle(document.body).backgroundColor,
  ink: getComputedStyle(document.body).color,
  overflows: document.documentElement.scrollWidth > innerWidth,
  pictures: [...document.querySelectorAll("details[open] svg")].map(x => x.clientHeight),
})</script>"""


def convolution(channels, order=LAST, target="cuda-sm90"):
    x, w = (
        Placeholder(shape, "bfloat16", dense_strides(shape, order))
        for shape in ((8, channels, 28, 28), (64, channels, 3, 3))
    )
    return tw.explain(tw.conv, x, w, padding=1, target=target)


def test_advice_names_the_change_and_goes_once_it_is_made():
    assert "advice: src: 54 channels: a multiple of 8 would allow TMA" in str(convolution(54))
    assert "advice" not in str(convolution(56))


def test_the_text_of_a_long_plan_fits_a_screen():
    x, w = Placeholder((8, 64, 9, 9, 9), "bfloat16"), Placeholder((64, 64, 3, 3, 3), "bfloat16")
    lines = str(tw.explain(tw.conv_transpose, x, w, stride=2, target="cpu")).splitlines()
    assert len(lines) <= 48
    assert any("requirements" in line for line in lines)


def test_the_picture_shows_each_lane_and_the_masked_tail():
    page = tw.explain(tw.reorder, Placeholder((13,), "float32"), "a", target="cpu-avx2").html()
    picture = page.split("<figure>")[1].split("</figure>")[0]
    assert re.findall(r">(\d+)</text>", picture)[-5:] == list("01234")
    assert picture.count("url(#masked") == 1


@pytest.mark.parametrize("target", ["cpu", "cuda-sm80", "xe-pvc"])
def test_the_page_has_every_part_on_every_target(target):
    plan = convolution(24, target=target)
    page = plan.html()
    for part in ("Problem", "Requirements", "Resources", "Roofline", "place_values", "<figure>"):
        assert part in page
    assert html.escape(plan.source) in page
    assert "Refused" in page or target != "xe-pvc"
    assert html.escape(page.partition("<body>")[2]) in plan._repr_html_()


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "plan.html"
    problem = f"mb8ic54ih28oc64kh3ph1n{HOSTILE_NAME}"
    flags = ["--dt", "bf16", "--target", "cuda-sm90", "--html", str(path)]
    assert execute(["explain", problem, *flags]) == 0
    return problem, path.read_text(encoding="utf-8")


def test_a_name_with_markup_stays_text(page):
    problem, text = page
    assert "<script" not in text
    assert f"<h1>{html.escape(problem)}</h1>" in text


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_in_a_browser(page, scheme, tmp_path):
    browser = (
        shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("no Chromium")
    )
    (tmp_path / "probed.html").write_text(page[1].replace("</body>", PROBE), encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += [f"--blink-settings=preferredColorScheme={int(scheme == 'light')}"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    command = [browser, *flags, (tmp_path / "probed.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(\{.*\})", dom)[1]))
    assert (seen["title"], seen["scripts"], seen["fetched"]) == (page[0], 1, 0)
    paper, ink = (int(re.search(r"\d+", seen[part])[0]) for part in ("paper", "ink"))
    assert (paper - ink) * (1 if scheme == "light" else -1) > 200
    assert not seen["overflows"]
    assert min(seen["pictures"]) > 10

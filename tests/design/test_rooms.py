"""The rooms below `problems` know views and tiles, and no operation."""

import re
from pathlib import Path

import pytest

import tilewright


@pytest.mark.parametrize("room", ["ir", "tensor", "plan", "builder", "passes", "targets"])
def test_no_file_mentions_convolution(room):
    folder = Path(tilewright.__file__).parent / room
    files = [path for path in folder.rglob("*.*") if "__pycache__" not in path.parts]
    mention = re.compile(r"convol|(?<![a-z])conv(?![a-z])", re.IGNORECASE)
    assert files
    assert [path.name for path in files if mention.search(path.name + path.read_text())] == []

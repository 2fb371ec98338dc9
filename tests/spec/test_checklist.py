"""Every item of the compiler's specification has a test named for it."""

import re
from pathlib import Path

ITEM_COUNTS = {"i": 5, "p": 5, "l": 15, "g": 6, "v": 12, "a": 18, "b": 12, "t": 3}


def test_every_item_has_a_test():
    items = {f"{letter}{n + 1}" for letter, count in ITEM_COUNTS.items() for n in range(count)}
    sources = "\n".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert len(items) == 76
    assert set(re.findall(r"^def test_([a-z]\d+)_", sources, re.MULTILINE)) == items

"""The manual's list of operators is the importer's.

After a change to the rules, `python -m tests.onnx.test_manual` writes it again.
"""

import re
from pathlib import Path

from tilewright.onnx.operators import FUNCTIONS, RULES

PAGE = Path(__file__).resolve().parents[2] / "docs/onnx.md"
LIST = re.compile(r"(?<=<!-- operators -->\n).*(?=<!-- end -->)", re.DOTALL)
RUNTIME = "com.microsoft."


def listed(names):
    return ", ".join(f"`{name.removeprefix(RUNTIME)}`" for name in sorted(names))


def tables():
    on_host = {name for name, rule in RULES.items() if rule.on_host}
    runtime = {name for name in RULES if name.startswith(RUNTIME)} | {
        "SimplifiedLayerNormalization"
    }
    yield from ("", "| Kind | Operators |", "| --- | --- |")
    yield f"| In kernels | {listed({'Constant', *RULES, *FUNCTIONS} - on_host - runtime)} |"
    yield f"| On the host, in NumPy | {listed(on_host)} |"
    yield f"| ONNX Runtime's own | {listed(runtime)} |"
    yield from ("", "| Operator | Takes only |", "| --- | --- |")
    for name, rule in sorted(RULES.items()):
        limits = [
            f"`{attribute}` {', '.join(filter(None, map(str, values)))}"
            for attribute, values in rule.only.items()
            if attribute not in ("auto_pad", "approximate")  # which have all their values
        ]
        if limits:
            yield f"| `{name}` | {'; '.join(limits)} |"
    yield ""


def page():
    return LIST.sub(lambda _: "".join(f"{x}\n" for x in tables()), PAGE.read_text(encoding="utf-8"))


def test_the_list_of_operators_is_the_importers():
    assert PAGE.read_text(encoding="utf-8") == page()
    assert "`Conv`" in page()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

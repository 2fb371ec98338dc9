"""An entry point's routine as three tables, and the C that makes a frame from them.

The routine is the one that a launcher would run in this process (`targets/routines.py`). An entry
point keeps nothing between calls, so each starts from a new frame.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.export.interface import Entry
from tilewright.targets.routines import CONTEXT, ROUTINE, WORD_BYTES, Assembler, Resolved


class Tables:
    """The `routine`, a new `frame`, and the words of it that are `pointers` into the frame."""

    def __init__(self, entry: Entry, code: Assembler) -> None:
        self._entry, self._code = entry, code
        (self.routine,) = code.finish(code.take())
        self.frame: list[Resolved] = [code.symbols.get(*x) for x in enumerate(code.initial)]
        self.pointers, self.frame_bytes = sorted(code.pointers), len(self.frame) * WORD_BYTES

    def name_of(self, table: str) -> str:
        return f"{self._entry.name}_{table}_table"

    def filling(self, context: str) -> Iterator[str]:
        """Fills the memory that the C variable `tw_words` points to, for this call."""
        entry, code = self._entry, self._code
        yield f"memcpy(tw_words, {self.name_of('frame')}, {self.frame_bytes});"
        yield f"for (int tw_n = 0; tw_n < {len(self.pointers)}; tw_n++)"
        yield f"  tw_words[{self.name_of('pointers')}[tw_n]] += (intptr_t)tw_words;"
        addresses = {ROUTINE: self.name_of("routine"), CONTEXT: context}
        addresses |= zip(code.bases, entry.bases, strict=True)
        yield from (f"tw_words[{word}] = (int64_t)(uintptr_t){x};" for word, x in addresses.items())
        for word, size in zip(code.sizes, entry.sizes.values(), strict=True):
            yield f"tw_words[{word}] = {size};"
        if entry.scalars:
            yield f"const double tw_floats[] = {{{', '.join(entry.scalars)}}};"
            yield f"memcpy(tw_words + {code.scalars[0]}, tw_floats, sizeof tw_floats);"

"""A host program as a table of instructions, which native code runs with no Python in it.

The instructions work on a *frame* of 64-bit words. A call writes its sizes, scalars and addresses
at the frame's start; the rest holds constants, the terms' values and each kernel's arguments.
With `m` in word 2, and 7 and 8 in words 5 and 6, the term `(m + 7) / 8` is

    + 7 2 5        word 7 = word 2 + word 5
    / 8 7 6        word 8 = word 7 / word 6

A frame is kept from call to call, so what follows from the sizes alone is computed only when they
change. Writing a table takes microseconds for each kernel, and compiling the same steps would take
a millisecond. `cpu/executing.py` runs the tables.

An export holds the same table and frame. Addresses and the driver's constants are then *symbols*:
names that are left for its compiler and linker.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from typing import TypeAlias

from tilewright.errors import KernelError
from tilewright.targets.host_program import Term, evaluate

Word: TypeAlias = int  # a position in the frame
Resolved: TypeAlias = int | str  # a number, or in an export a symbol
Routine: TypeAlias = list[int]  # four numbers for each instruction: opcode, result, left, right

# Those of terms. Sums and products saturate, and a quotient by zero is zero.
OPERATORS = ("+", "*", "/", "%", "min", "max", "&", "|", "^", "<", "==", "magic", "div_magic")
OPCODES = (
    *OPERATORS,
    "copy",
    "narrow",  # a float64 to a float32
    "track",  # sets the result if left differs from right, which then takes its value
    "skip",  # if left is zero, as many instructions as the result's field says
    "call",  # the function in left, on the words from right on; stops with a status that is not 0
    "stop",  # with the status in right, unless left is zero
)
MOST_ARGUMENTS = 15  # of a function that is called: `cuTensorMapEncodeIm2col` has that many
WORD_BYTES = 8
ALIGNMENT_BYTES = 64  # of a frame
ROUTINE, CONTEXT = 0, 1  # the words with the address of the routine, and the stream or the team

_NUMBER_OF = {name: number for number, name in enumerate(OPCODES)}
_LARGEST = 2**63 - 1


class Assembler:
    """Lays out a frame, and writes routines for it.

    Values are computed in a prologue, which all its routines share. Actions follow it, in the order
    in which they were written.
    """

    def __init__(
        self, sizes: int, scalars: int = 0, bases: int = 0, is_exported: bool = False
    ) -> None:
        self.inputs, self._is_exported = (sizes, scalars, bases), is_exported
        self.initial: list[int] = []  # the words of a new frame
        self.pointers: set[Word] = set()  # those to which the frame's own address is to be added
        self.symbols: dict[Word, str] = {}  # those that start as a symbol's value
        self._names: dict[Word, str] = {}
        self._sources: list[int] = []  # for each word, a bit for each input that it depends on
        self._known: dict[object, Word] = {}
        self._with_sizes: Routine = []
        self._at_each_call: Routine = []
        self._actions: Routine = []
        self._inputs(CONTEXT + 1)
        self.sizes, self.scalars, self.bases = map(self._inputs, self.inputs)
        self._other_than_sizes = ~sum(self._sources[word] for word in self.sizes)

    def _inputs(self, count: int) -> range:
        words = range(first := self.reserve([0] * count), first + count)
        self._sources[first:] = [1 << word for word in words]
        return words

    def inputs_of(self, words: Iterable[Word]) -> Iterator[Word]:
        """Those on which any of the words depends."""
        bits = reduce(operator.or_, map(self._sources.__getitem__, words), 0)
        while bits:
            yield (word := bits.bit_length() - 1)
            bits ^= 1 << word

    def reserve(self, numbers: Sequence[int], is_aligned: bool = False) -> Word:
        """The first of some new words, which start with these numbers."""
        if is_aligned:
            self.reserve([0] * (-len(self.initial) % (ALIGNMENT_BYTES // WORD_BYTES)))
        first = len(self.initial)
        self.initial += numbers
        self._sources += [0] * len(numbers)
        return first

    def resolved(self, name: str, find: Callable[[str], int]) -> Resolved:
        return name if self._is_exported else find(name)

    def constant(self, number: Resolved) -> Word:
        """A symbol is for blocks and calls, and not for arithmetic."""
        if isinstance(number, str):
            self._names[symbol := self.reserve([0])] = number
            return symbol
        if (word := self._known.get(number)) is None:
            word = self._known[number] = self.reserve([max(-_LARGEST, min(number, _LARGEST))])
        return word

    def known(self, word: Word) -> int | None:
        """The value of a word that never changes."""
        return None if self._sources[word] else self.initial[word]

    def _define(self, opcode: str, result: Word, left: Word, right: Word) -> None:
        sources = self._sources[result] = self._sources[left] | self._sources[right]
        prologue = self._at_each_call if sources & self._other_than_sizes else self._with_sizes
        prologue += _NUMBER_OF[opcode], result, left, right

    def compute(self, opcode: str, left: Word, right: Word | None = None) -> Word:
        """Folds constants, and computes no value twice."""
        key = opcode, left, left if right is None else right
        if (word := self._known.get(key)) is None:
            word = self._known[key] = self._simplified(*key) or self._computed(*key)
        return word

    def _simplified(self, opcode: str, left: Word, right: Word) -> Word | None:
        a, b = self.known(left), self.known(right)
        if a is not None and b is not None:
            with suppress(ZeroDivisionError, KernelError):
                operands = [a] if opcode == "magic" else [a, b]
                return self.constant(int(evaluate([opcode, *operands], {})))
            return self.constant(a if opcode == "%" else 0)
        if opcode == "+" and 0 in (a, b):
            return right if a == 0 else left
        return None

    def _computed(self, opcode: str, left: Word, right: Word) -> Word:
        self._define(opcode, result := self.reserve([0]), left, right)
        return result

    def combine(self, opcode: str, words: Iterable[Word], empty: int = 0) -> Word:
        distinct = dict.fromkeys(words) or [self.constant(empty)]
        return reduce(lambda left, right: self.compute(opcode, left, right), distinct)

    def negate(self, word: Word) -> Word:
        return self.compute("==", word, self.constant(0))

    def term(self, term: Term, names: Mapping[str, Word]) -> Word:
        if isinstance(term, int):
            return self.constant(term)
        if isinstance(term, str):
            return names[term]
        name, compute = term[0], self.compute
        first, *others = [self.term(operand, names) for operand in term[1:]]
        if name == "not":
            return self.negate(first)
        if name == "within":
            return compute(
                "&", compute("<", self.constant(-1), first), compute("<", first, *others)
            )
        if name == "select":
            fails = self.negate(first)
            if_true, if_false = compute("*", self.negate(fails), others[0]), others[1]
            return compute("+", if_true, compute("*", fails, if_false))
        if name == "magic":
            return compute(name, first)
        for other in others:
            first = compute(name, first, other)
        return first

    def block(self, words: Sequence[Word]) -> Word:
        """The first of consecutive words that have these values: an array or a structure."""
        first = self.reserve([self.initial[word] for word in words])
        for copy, word in enumerate(words, first):
            if self._sources[word]:
                self._define("copy", copy, word, word)
            elif word in self.pointers:
                self.pointers.add(copy)
            elif word in self._names:
                self.symbols[copy] = self._names[word]
        return first

    def addresses_of(self, words: Sequence[Word]) -> Word:
        """The first of an array of pointers."""
        first = self.reserve([word * WORD_BYTES for word in words])
        self.pointers.update(range(first, first + len(words)))
        return first

    def address_of(self, word: Word) -> Word:
        """For blocks and calls, and not for arithmetic."""
        self.pointers.add(pointer := self.reserve((word * WORD_BYTES,)))
        return pointer

    # Actions

    def act(self, opcode: str, result: Word, left: Word, right: Word) -> None:
        self._actions += _NUMBER_OF[opcode], result, left, right

    def call(self, function: Resolved, *arguments: Word) -> Word:
        """Of the C function at that address. Gives the word that has its first argument."""
        assert len(arguments) <= MOST_ARGUMENTS
        callee = self.constant(function)
        if isinstance(function, str):
            self.symbols[callee] = function
        self.act("call", 0, callee, first := self.block(arguments))
        return first

    def repeat(self, actions: Routine) -> None:
        """Actions that `take` gave."""
        self._actions += actions

    def stop_if(self, condition: Word, status: int) -> None:
        self.act("stop", 0, condition, self.constant(status))

    @contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        self.act("skip", 0, condition, 0)
        start = len(self._actions)
        yield
        self._actions[start - 3] = (len(self._actions) - start) // 4

    @contextmanager
    def when_changed(self, words: Iterable[Word]) -> Iterator[None]:
        """For what is to be done in a new frame, and again if one of the words has changed."""
        is_due = self.reserve([1])
        for word in dict.fromkeys(words):
            if self._sources[word]:
                self.act("track", is_due, word, self.reserve([0]))
        with self.when(is_due):
            yield
            self.act("copy", is_due, self.constant(0), 0)

    def finish(self, *routines: Routine) -> list[Routine]:
        """Whole routines, from actions that `take` gave. Nothing may be added afterwards."""
        with self.when_changed(self.sizes):
            self._actions += self._with_sizes
        prologue = self.take() + self._at_each_call
        self.stop_if(self.constant(1), 0)
        end = self.take()
        self.reserve([0] * MOST_ARGUMENTS)  # a call reads that many
        return [[*prologue, *actions, *end] for actions in routines]

    def take(self) -> Routine:
        """The actions since it was last called."""
        actions, self._actions = self._actions, []
        return actions

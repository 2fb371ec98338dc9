"""From a compiled stage to a program that the handlers can find by its key.

The key is a digest of the machine code and of all that says how it is launched. JAX's persistent
cache stores it with an executable, and finds that executable only by lowering the function again,
which adds the program. Another kernel has another key, so a stale executable cannot run it.
"""

from __future__ import annotations

import hashlib
import json
import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.ir.arith import round_up
from tilewright.jax import handlers
from tilewright.runtime.stages import NativeStage
from tilewright.targets.compiled import NativeTarget, Signature, Use
from tilewright.targets.cpu import dealing
from tilewright.targets.cpu.executing import Routines
from tilewright.targets.host_program import HostProgram, evaluate
from tilewright.targets.routines import ROUTINE

_LEAST_ALIGNMENT_BYTES = 128  # two cache lines, which processors fetch together
# In statements, which take some 15 microseconds. XLA's threads sleep sooner than our own do.
_WORTH_WAKING = 150_000

Key = tuple[int, int]

_ADDED: set[Key] = set()


class Compiled(NamedTuple):
    stage: NativeStage
    target: NativeTarget


class Program(NamedTuple):
    key: Key
    scratch_bytes: int

    def attribute(self, scalars: Sequence[float]) -> bytes:
        """The words that a custom call gives to its handler."""
        return struct.pack(f"2q{len(scalars)}d", *self.key, *scalars)


class _Scratch:
    """Where the workspaces lie in a call's last result, and on a CPU the team's memory too."""

    def __init__(self, host: HostProgram, threads: int) -> None:
        spaces, launches = host["workspaces"], host["launches"]
        alignment = max([_LEAST_ALIGNMENT_BYTES, *(x["alignment_bytes"] for x in spaces)])
        steps = sum(evaluate(x["groups"], {}) * x["most_steps"] for x in launches)
        threads = threads if steps > _WORTH_WAKING else min(threads, 1)
        stride = round_up(max((x["staging_bytes"] for x in launches), default=0), alignment)
        parts = [evaluate(space["size_bytes"], {}) for space in spaces]
        starts = [0]
        for size_bytes in (*parts, threads * dealing.PROGRESS_BYTES, threads * stride):
            starts.append(round_up(starts[-1] + size_bytes, alignment))
        *self.offsets_bytes, progress, staging, end = starts
        self.size_bytes = end + alignment
        self.fields = alignment, threads, progress, staging, stride  # the last of a `Record`


def program_for(compiled: Mapping[int, Compiled], buffers: Sequence[int], threads: int) -> Program:
    """Adds it to the handlers' table, if it is new. The caller holds the build lock.

    `compiled` is by XLA's number of each device. `buffers` has the position of each of a stage's
    arrays among the custom call's arguments and results. A GPU has no `threads`.
    """
    digest = hashlib.sha256(json.dumps([buffers, threads]).encode())
    for device, (stage, _) in compiled.items():
        digest.update(json.dumps([device, stage.host, len(stage.code)]).encode() + stage.code)
    key: Key = struct.unpack_from("2q", digest.digest())
    scratches = {device: _Scratch(x.stage.host, threads) for device, x in compiled.items()}
    if key not in _ADDED:
        for device, scratch in scratches.items():
            _add(key, device, compiled[device], buffers, scratch)
        _ADDED.add(key)
    return Program(key, max(scratch.size_bytes for scratch in scratches.values()))


def _add(
    key: Key, device: int, compiled: Compiled, buffers: Sequence[int], scratch: _Scratch
) -> None:
    stage, target = compiled
    scalars, last = len(stage.host["scalars"]), len(buffers)
    addresses = [(x, 0) for x in buffers] + [(last, x) for x in scratch.offsets_bytes]
    uses = []
    if stage.host["launches"]:
        uses.append(Use(stage.executable.code, {}, addresses, range(scalars)))
    code = target.assemble(uses, Signature((), scalars, last + 1))
    routines = Routines(code, [code.take()], owner=uses)
    frame, pointers = array("q", code.initial), array("q", code.pointers)
    frame[ROUTINE] = routines.addresses[0]
    tables = *frame.buffer_info(), *pointers.buffer_info()
    handlers.add(
        handlers.Record(*key, device, *tables, *scratch.fields), (routines, frame, pointers)
    )

"""Scattered, block and 2D messages as OpenCL C. Each takes its address from its header."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.ir.expr import TRUE, Expr
from tilewright.ir.stmt import Action, Send, Send2D, Transform
from tilewright.ir.types import Space
from tilewright.targets.xe.scalars import OpenClExpressions, word_type
from tilewright.targets.xe.storage import LANES_2D, word_bits_of
from tilewright.targets.xe.words import components, pack, unpack, vector, vector_type

_LONGEST_VECTOR = 8
_BLOCK_SUFFIXES = {8: "_uc", 16: "_us", 32: "", 64: "_ul"}
_OPERATIONS_2D = {
    (Action.LOAD, Transform.PLAIN): "read",
    (Action.LOAD, Transform.VNNI): "read_transform",
    (Action.LOAD, Transform.TRANSPOSE): "read_transpose",
    (Action.STORE, Transform.PLAIN): "write",
    (Action.PREFETCH, Transform.PLAIN): "prefetch",
}


def _guard(printer: OpenClExpressions, mask: Expr) -> str:
    return "" if mask is TRUE else f"if ({printer.text(mask)}) "


def _pointer(printer: OpenClExpressions, send: Send, pointee: str) -> str:
    assert send.header is not None
    address = printer.text(send.header)
    if send.pointer.type.space is Space.STAGING:
        return f"((local {pointee}*)(staging + {address}))"
    return f"((global {pointee}*){address})"


def _load(
    printer: OpenClExpressions, send: Send, word_bits: int, reads: list[tuple[str, int]]
) -> Iterator[str]:
    """`reads` gives each read's text and its number of words."""
    word = word_type(word_bits)
    fill = "0" if send.fill is None else pack(printer, [send.fill] * send.count, word_bits)[0]
    names = {f"w{i}": read for i, read in enumerate(reads)}
    declared = (
        f"{vector_type(word, n)} {name} = ({word})({fill});" for name, (_, n) in names.items()
    )
    loaded = (f"{name} = {read};" for name, (read, _) in names.items())
    words = [part for name, (_, n) in names.items() for part in components(name, n)]
    yield f"{{ {' '.join(declared)} {_guard(printer, send.mask)}{{ {' '.join(loaded)} }}"
    yield f"  {' '.join(unpack(printer, words, word_bits, send.slots))} }}"


def _atomic_add(printer: OpenClExpressions, send: Send) -> str:
    (value,) = send.slots
    target = _pointer(printer, send, f"atomic_{printer.type_of(value)}")
    order = "memory_order_relaxed, memory_scope_device"
    return f"atomic_fetch_add_explicit({target}, {printer.text(value)}, {order});"


def _scattered(printer: OpenClExpressions, send: Send) -> Iterator[str]:
    word_bits = word_bits_of(send)
    word, count = word_type(word_bits), send.count * send.type.bits // word_bits
    pointer = _pointer(printer, send, vector_type(word, count))
    if send.action is Action.LOAD:
        yield from _load(printer, send, word_bits, [(f"*{pointer}", count)])
        return
    if send.action is Action.STORE:
        text = f"*{pointer} = {vector(word, pack(printer, send.slots, word_bits))};"
    elif send.action is Action.PREFETCH:
        text = f"prefetch({pointer}, 1);"
    else:
        text = _atomic_add(printer, send)
    yield _guard(printer, send.mask) + text


def _block(printer: OpenClExpressions, send: Send, lanes: int) -> Iterator[str]:
    bits, length = send.type.bits, min(send.count, _LONGEST_VECTOR)
    word, guard = word_type(bits), _guard(printer, send.mask)
    pointer, suffix = _pointer(printer, send, word), vector_type(_BLOCK_SUFFIXES[bits], length)
    starts = {at: f"{pointer} + {at * lanes}" for at in range(0, send.count, length)}
    if send.action is Action.PREFETCH:
        yield f"{guard}prefetch({pointer} + get_sub_group_local_id() * {send.count}, 1);"
    elif send.action is Action.STORE:
        words = pack(printer, send.slots, bits)
        for at, start in starts.items():
            data = vector(word, words[at : at + length])
            yield f"{guard}intel_sub_group_block_write{suffix}({start}, {data});"
    else:
        reads = [f"intel_sub_group_block_read{suffix}({start})" for start in starts.values()]
        yield from _load(printer, send, bits, [(read, length) for read in reads])


def _staged_block(printer: OpenClExpressions, send: Send, lanes: int) -> Iterator[str]:
    """The built-ins for local memory ask for more alignment than a plan has proved."""
    bits = send.type.bits
    pointer = _pointer(printer, send, word_type(bits))
    places = [f"{pointer}[get_sub_group_local_id() + {i * lanes}]" for i in range(send.count)]
    if send.action is Action.LOAD:
        yield from _load(printer, send, bits, [(place, 1) for place in places])
        return
    writes = zip(places, pack(printer, send.slots, bits), strict=True)
    yield f"{_guard(printer, send.mask)}{{ {' '.join(f'{to} = {word};' for to, word in writes)} }}"


def print_send(printer: OpenClExpressions, send: Send, lanes: int) -> Iterator[str]:
    if not send.is_block:
        return _scattered(printer, send)
    is_staged = send.pointer.type.space is Space.STAGING
    return (_staged_block if is_staged else _block)(printer, send, lanes)


def print_send_2d(printer: OpenClExpressions, send: Send2D) -> Iterator[str]:
    shape, header, text = send.shape, send.header, printer.text
    assert header is not None
    name = (
        f"intel_sub_group_2d_block_{_OPERATIONS_2D[send.action, shape.transform]}"
        f"_{shape.bits}b_{shape.height}r{shape.width}x{shape.count}c"
    )
    sizes = [f"(int){text(size)} + 1" for size in (header.width, header.height, header.pitch)]
    y = f"(int){text(header.y)}"
    if send.mask is not TRUE:
        # A block above the surface touches no memory and loads zeros, with no branch.
        y = f"{text(send.mask)} ? {y} : {-shape.height}"
    corner = f"(int2)((int){text(header.x)}, {y})"
    arguments = ", ".join([f"(global void*){text(header.address)}", *sizes, corner])
    if send.action is Action.PREFETCH:
        yield f"{name}({arguments});"
        return
    word_bits = word_bits_of(send)
    count = shape.count * -(-shape.bits * shape.height * shape.width // (LANES_2D * word_bits))
    data = f"{word_type(word_bits)} w[{count}]"
    if send.action is Action.STORE:
        yield f"{{ {data} = {{{', '.join(pack(printer, send.slots, word_bits))}}};"
        yield f"  {name}({arguments}, w); }}"
        return
    # Each block of the payload is padded to whole registers, which the built-in leaves out.
    each, slots_each = count // shape.count, len(send.slots) // shape.count
    held = each * word_bits // send.slots[0].type.bits
    slots = [slot for i, slot in enumerate(send.slots) if i % slots_each < held]
    yield f"{{ {data}; {name}({arguments}, w);"
    yield f"  {' '.join(unpack(printer, [f'w[{i}]' for i in range(count)], word_bits, slots))} }}"

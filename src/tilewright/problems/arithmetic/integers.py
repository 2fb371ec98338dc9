"""Exact integer arithmetic. Each result's range is worked out first, and decides its width.

With `y` an int32, `y >> 4` stays in 32 bits, `y * 100000` takes 64, and `y * y * y` takes `limbs`.
Nothing wraps. Division rounds down, and by zero it gives 0, as in NumPy.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.errors import ArgumentError
from tilewright.ir import values
from tilewright.ir.expr import Expr, Op
from tilewright.ir.types import F32, F64, S32, S64, Type
from tilewright.problems.arithmetic import limbs
from tilewright.problems.arithmetic.numbers import Integer, convert

MAX_BITS = 512
_MOST_SHIFT = 63
_QUOTIENT_BITS = 46  # that one division in float64 is sure to settle
_HEADROOM = 2**29


def literal(value: int) -> Integer:
    blank = _unbuilt(value, value)
    word = _word_for(blank)
    parts = (
        limbs.of_constant(value, _count(blank)) if word is None else (values.constant(value, word),)
    )
    return replace(blank, parts=parts)


def of_condition(condition: Expr) -> Integer:
    return Integer((convert(condition, S32),), 0, 1)


def _unbuilt(*ends: int) -> Integer:
    """The range of these, with no IR yet."""
    if (bits := max(map(abs, ends)).bit_length()) > MAX_BITS:
        raise ArgumentError(
            f"an integer here could need {bits} bits, and at most {MAX_BITS} are supported: "
            "limit it with tw.clip, & or %, or make it a float by multiplying with 1.0"
        )
    return Integer((), min(ends), max(ends))


def _word_for(*integers: Integer) -> Type | None:
    """The type that holds them all, if any does. One that has 64 bits already keeps them."""
    is_wide = any(part.type.bits == 64 for x in integers for part in x.parts)
    return next((t for t in (S32, S64)[is_wide:] if all(x.fits(t) for x in integers)), None)


def _count(*integers: Integer) -> int:
    return max(limbs.count_for(x.low, x.high) for x in integers)


def _limbs(x: Integer, count: int) -> limbs.Limbs:
    if x.is_literal:
        return limbs.of_constant(x.low, count)
    wide = tuple(convert(part, S64) for part in x.parts)
    return wide if len(wide) == count else limbs.carried(wide, count)


def _alike(*integers: Integer) -> list[tuple[Expr, ...]]:
    """Their parts in one form. An unbuilt one only adds its range."""
    word, built = _word_for(*integers), [x for x in integers if x.parts]
    if word is None:
        return [_limbs(x, _count(*integers)) for x in built]
    return [(convert(x.parts[0], word),) for x in built]


def from_columns(columns: Sequence[Expr], low: int, high: int) -> Integer:
    """The sum of `columns[i] * 2**(28 * i)`, which the caller knows to be in this range."""
    result = _unbuilt(low, high)
    return replace(result, parts=limbs.carried(columns, 1 if result.fits(S64) else _count(result)))


def parts_within(x: Integer, low: int, high: int) -> tuple[Expr, ...]:
    """The parts of `x` in the narrowest form that holds all of a range, which it lies in."""
    room = _unbuilt(low, high)
    if word := _word_for(room):
        return (convert(x.parts[0], word),)
    return _limbs(x, _count(room))


def columns_of(x: Integer, terms: int) -> tuple[Expr, ...]:
    """Parts of `x`, so many of which can be added with no overflow. `from_columns` joins them."""
    word = _word_for(_unbuilt(x.low * terms, x.high * terms))
    return _limbs(x, _count(x)) if word is None else (convert(x.parts[0], word),)


def _within(x: Integer, low: int, high: int) -> Integer:
    """With a range that the caller has proved."""
    return from_columns(x.parts, max(low, x.low), min(high, x.high))


def to_float(x: Integer, type_: Type) -> Expr:
    if x.is_literal:
        return values.constant(x.low, type_)
    if len(x.parts) > 1:
        return values.cast(limbs.to_float64(x.parts, to_odd=type_ is not F64), type_)
    return values.cast(convert(x.parts[0], S32) if x.fits(S32) else x.parts[0], type_)


def to_rough_float(x: Integer) -> Expr:
    return to_float(x, F32) if x.rough is None else x.rough


def saturated(x: Integer, type_: Type) -> Integer:
    low, high = type_.limits
    return x if x.fits(type_) else minimum(maximum(x, literal(low)), literal(high))


def _rough_sum(op: Op, a: Integer, b: Integer) -> Expr | None:
    """For an int32 and a smaller one, such as a bias and a sum, whose total needs 33 bits.

    The larger is clamped to leave room for the other, and what that takes off is added as a float.
    """
    small, large = sorted((a, b), key=lambda x: x.magnitude)
    if small.magnitude > _HEADROOM or _word_for(a, b) is not S32:
        return None
    whole, room = large.parts[0], S32.limits[1] - small.magnitude
    clamped = values.minimum(values.maximum(whole, -room), room)
    excess = convert(whole - clamped, F32)
    if large is a:
        return convert(values.binary(op, clamped, b.parts[0]), F32) + excess
    return values.binary(op, convert(values.binary(op, a.parts[0], clamped), F32), excess)


def _added(op: Op, a: Integer, b: Integer, low: int, high: int) -> Integer:
    pairs = zip(*_alike(a, b, _unbuilt(low, high)), strict=True)
    result = from_columns([values.binary(op, x, y) for x, y in pairs], low, high)
    return result if result.fits(S32) else replace(result, rough=_rough_sum(op, a, b))


def add(a: Integer, b: Integer) -> Integer:
    return _added(Op.ADD, a, b, a.low + b.low, a.high + b.high)


def subtract(a: Integer, b: Integer) -> Integer:
    return _added(Op.SUB, a, b, a.low - b.high, a.high - b.low)


def negate(x: Integer) -> Integer:
    return subtract(literal(0), x)


def multiply(a: Integer, b: Integer) -> Integer:
    span = _unbuilt(*(x * y for x in (a.low, a.high) for y in (b.low, b.high)))
    if word := _word_for(a, b, span):
        columns = [convert(a.parts[0], word) * convert(b.parts[0], word)]
    else:
        columns = limbs.product(_limbs(a, _count(a)), _limbs(b, _count(b)))
    result = from_columns(columns, 0 if a is b else span.low, span.high)
    if result.fits(S32) or max(result.magnitude, a.magnitude, b.magnitude) >= 2**127:
        return result
    rough = to_rough_float(a) * to_rough_float(b)
    # An integer has no negative zero.
    return replace(result, rough=rough if a.low > 0 or b.low > 0 else rough + 0.0)


def compare(op: Op, a: Integer, b: Integer) -> Expr:
    x, y = _alike(a, b)
    if len(x) == 1:
        return values.binary(op, x[0], y[0])
    if op in (Op.LT, Op.LE):
        return limbs.less(x, y) if op is Op.LT else ~limbs.less(y, x)
    same = values.all_of(map(values.equal, x, y))
    return same if op is Op.EQ else ~same


def _is(x: Integer, value: int) -> Expr:
    return compare(Op.EQ, x, literal(value))


def _is_negative(x: Integer) -> Expr:
    return x.parts[-1] < 0


def _with_rough(
    result: Integer, function: Callable[[Expr, Expr], Expr], a: Integer, b: Integer
) -> Integer:
    if a.rough is None and b.rough is None:
        return result
    return replace(result, rough=function(to_rough_float(a), to_rough_float(b)))


def select(condition: Expr, a: Integer, b: Integer) -> Integer:
    parts = tuple(values.select(condition, x, y) for x, y in zip(*_alike(a, b), strict=True))
    result = Integer(parts, min(a.low, b.low), max(a.high, b.high))
    return _with_rough(result, lambda x, y: values.select(condition, x, y), a, b)


def _extreme(op: Op, a: Integer, b: Integer) -> Integer:
    choose = min if op is Op.MIN else max
    low, high = choose(a.low, b.low), choose(a.high, b.high)
    x, y = _alike(a, b)
    if len(x) == 1:
        result = Integer((values.binary(op, x[0], y[0]),), low, high)
    else:
        first_wins = limbs.less(x, y) if op is Op.MIN else limbs.less(y, x)
        result = _within(select(first_wins, a, b), low, high)
    return _with_rough(result, lambda p, q: values.binary(op, p, q), a, b)


def minimum(a: Integer, b: Integer) -> Integer:
    return _extreme(Op.MIN, a, b)


def maximum(a: Integer, b: Integer) -> Integer:
    return _extreme(Op.MAX, a, b)


def absolute(x: Integer) -> Integer:
    return x if x.low >= 0 else _within(maximum(x, negate(x)), 0, x.magnitude)


def bitwise(op: Op, a: Integer, b: Integer) -> Integer:
    size = 2 ** max(a.high, b.high, ~a.low, ~b.low).bit_length()
    masks = [x.high for x in (a, b) if x.low >= 0]
    if op is Op.AND and masks:
        low, high = 0, min(masks)
    else:
        low, high = 0 if len(masks) == 2 else -size, size - 1
    pairs = zip(*_alike(a, b), strict=True)
    return from_columns([values.binary(op, x, y) for x, y in pairs], low, high)


def invert(x: Integer) -> Integer:
    return subtract(literal(x.unsigned_max or -1), x)


def _clipped(x: Integer, low: int, high: int) -> Integer:
    if x.is_literal:
        return literal(min(max(x.low, low), high))
    x = maximum(x, literal(low)) if x.low < low else x
    return minimum(x, literal(high)) if x.high > high else x


def _power_of_two(exponent: Integer) -> Integer:
    low, high = 2**exponent.low, 2**exponent.high
    if exponent.is_literal:
        return literal(low)
    if word := _word_for(_unbuilt(high)):
        one = values.constant(1, word)
        return Integer((values.binary(Op.SHL, one, convert(exponent.parts[0], word)),), low, high)
    count = limbs.count_for(low, high)
    return Integer(limbs.power_of_two(convert(exponent.parts[0], S64), count), low, high)


def shift_left(x: Integer, count: Integer) -> Integer:
    """A count outside 0 to 63 gives 0."""
    usable = _clipped(count, 0, _MOST_SHIFT)
    if count.high < 0 or count.low > _MOST_SHIFT:
        return literal(0)
    shifted = multiply(x, _power_of_two(usable))
    if count.low >= 0 and count.high <= _MOST_SHIFT:
        return shifted
    return select(compare(Op.EQ, count, usable), shifted, literal(0))


def shift_right(x: Integer, count: Integer) -> Integer:
    """A negative count shifts every bit out."""
    most = max(x.high, ~x.low).bit_length()
    usable = _clipped(count, 0, most)
    if count.low < 0:
        usable = select(_is_negative(count), literal(most), usable)
    ends = [value >> n for value in (x.low, x.high) for n in (usable.low, usable.high)]
    if len(x.parts) == 1:
        (word,) = x.parts
        columns = (values.binary(Op.SHR, word, convert(usable.parts[0], word.type)),)
        return from_columns(columns, min(ends), max(ends))
    # Shifting left to the end of a limb leaves only whole limbs to drop.
    dropped = usable.high // limbs.BITS + 1
    exponent = dropped * limbs.BITS - convert(usable.parts[0], S64)
    factor = limbs.power_of_two(exponent, dropped + 1)
    if usable.is_literal:
        factor = limbs.of_constant(2 ** (dropped * limbs.BITS - usable.low), dropped + 1)
    raised = limbs.carried(limbs.product(x.parts, factor), len(x.parts) + dropped + 1)
    return from_columns(raised[dropped:], min(ends), max(ends))


def _near_quotient(a: Integer, b: Integer) -> tuple[Integer, Integer]:
    """A quotient that is less than one away from `a / b`, and what it leaves of `a`."""
    if word := _word_for(a, b):
        x, y = convert(a.parts[0], word), convert(b.parts[0], word)
        truncated = values.binary(Op.QUOTIENT, x, y)
        return (
            Integer((truncated,), min(a.low, -a.high), a.magnitude),
            Integer((x - truncated * y,), 1 - b.magnitude, b.magnitude - 1),
        )
    quotient, rest, divisor = literal(0), a, to_float(b, F64)
    reach = 2 * a.magnitude + 2
    for _ in range(a.magnitude.bit_length() // _QUOTIENT_BITS + 1):
        digits = limbs.nearest(to_float(rest, F64) / divisor, limbs.count_for(-reach, reach))
        step = from_columns(digits, -reach, reach)
        quotient = _within(add(quotient, step), -reach, reach)
        rest = _within(subtract(rest, multiply(step, b)), -reach, reach)
    return quotient, rest


def divide(a: Integer, b: Integer) -> tuple[Integer, Integer]:
    """The quotient and the remainder, which has the divisor's sign."""
    if b.is_literal and b.low > 0 and b.low.bit_count() == 1:
        places = literal(b.low.bit_length() - 1)
        return shift_right(a, places), bitwise(Op.AND, a, literal(b.low - 1))
    # Hardware traps on these two divisors. Lanes that hold no element may have any value, so
    # the range cannot rule them out.
    is_plain = b.is_literal and b.low not in (0, -1)
    divisor = b if is_plain else select(_is(b, 0) | _is(b, -1), literal(1), b)
    quotient, rest = _near_quotient(a, divisor)
    is_over = ~_is(rest, 0) & (_is_negative(rest) ^ _is_negative(divisor))
    least, greatest = min(0, b.low + 1), max(0, b.high - 1)
    remainder = _corrected(
        operator.add, rest, select(is_over, divisor, literal(0)), least, greatest
    )
    ends = [x // y for x in (a.low, a.high) for y in (b.low, b.high) if b.low > 0 or b.high < -1]
    ends = ends or [min(a.low, -a.high), max(a.high, ~a.low, 0)]
    quotient = _corrected(operator.sub, quotient, of_condition(is_over), min(ends), max(ends))
    if b.low <= -1 <= b.high:
        quotient = select(_is(b, -1), negate(a), quotient)
    if b.low <= 0 <= b.high:
        quotient = select(_is(b, 0), literal(0), quotient)
    return quotient, remainder


def _corrected(
    function: Callable[[Expr, Expr], Expr], x: Integer, by: Integer, low: int, high: int
) -> Integer:
    """A sum or a difference that is known to be in this range, and so need not be widened."""
    if len(x.parts) == len(by.parts) == 1:
        word = S64 if 64 in (x.parts[0].type.bits, by.parts[0].type.bits) else S32
        return Integer(
            (function(convert(x.parts[0], word), convert(by.parts[0], word)),), low, high
        )
    return from_columns(list(map(function, *_alike(x, by))), low, high)


def power(base: Integer, exponent: Integer) -> Integer | None:
    """None if the exponent may be negative, or the power too large."""
    if exponent.low < 0 or base.magnitude.bit_length() * exponent.high > MAX_BITS:
        return None
    result, reach = literal(1), max(1, base.magnitude**exponent.high)
    for bit in range(exponent.high.bit_length()):
        base = multiply(base, base) if bit else base
        is_clear = _is(bitwise(Op.AND, exponent, literal(1 << bit)), 0)
        factor = select(is_clear, literal(1), base)
        columns = limbs.product(_limbs(result, _count(result)), _limbs(factor, _count(factor)))
        result = from_columns(columns, -reach, reach)
    return result

"""A vector register as a Numba type, and the few instructions on it that the kernels are written in.

LLVM lowers the same code to AVX2, AVX-512 or NEON. A vector holds float32; a `uint16` pointer is to bfloat16.
"""

from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils, codegen
from numba.extending import models, register_model

_ASKED_FOR = vars(config)["CPU_FEATURES"]
FEATURES = (codegen.get_host_cpu_features() if _ASKED_FOR is None else _ASKED_FOR).split(",")
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES else 4
OUTS, VECTORS = 8 if "+avx512f" in FEATURES else 4, 3
"""A tile's sums fill three quarters of the registers on x86. On Arm, LLVM would spill the larger tile."""

_PAIR_PRODUCTS = {"+avx512bf16": "llvm.x86.avx512bf16.dpbf16ps.512", "+bf16": "llvm.aarch64.neon.bfdot.v4f32.v8bf16"}
_I16, _I32, _I64 = map(ir.IntType, (16, 32, 64))
_FLOATS, _WORDS, _HALVES = (ir.VectorType(item, LANES) for item in (ir.FloatType(), _I32, _I16))


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


vector = _Vector("vector")
intrinsic: Any = extending.intrinsic
jitable: Any = extending.register_jitable(error_model="numpy", _nrt=False)
inlined: Any = extending.register_jitable(error_model="numpy", _nrt=False, forceinline=True)
Pointer = Any


def instruction(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *arguments)` callable from kernels. Integers reach it as 64 bits."""

    def define(emit: Callable[..., Any]) -> Any:
        def typed(_: Any, *kinds: Any) -> Any:
            packed = types.StarArgTuple.from_types([types.int64 if k in types.integer_domain else k for k in kinds])
            return result(packed), lambda _, b, __, values: emit(b, *cgutils.unpack_tuple(b, values[0]))

        typed.__name__ = emit.__name__
        return intrinsic(typed)

    return define


def _llvm(b: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def _each(b: Any, value: Any) -> Any:
    blank = ir.VectorType(value.type, LANES)(None)
    return b.shuffle_vector(b.insert_element(blank, value, _I32(0)), blank, _WORDS([0] * LANES))


def _first(b: Any, count: Any) -> Any:
    return b.icmp_signed("<", _WORDS(list(range(LANES))), _each(b, b.trunc(count, _I32)))


def _place(b: Any, pointer: Any, index: Any, kind: Any) -> Any:
    return b.bitcast(b.gep(pointer, [index]), kind.as_pointer())


def _stored_as(pointer: Any) -> tuple[Any, str]:
    return (_HALVES, f"v{LANES}i16.p0") if pointer.type.pointee == _I16 else (_FLOATS, f"v{LANES}f32.p0")


def _high(b: Any, words: Any) -> Any:
    return b.bitcast(b.shl(words, _WORDS([16] * LANES)), _FLOATS)


@instruction(vector)
def load(b: Any, pointer: Any, index: Any, count: Any) -> Any:
    """At most `count` items; nothing beyond them is touched, and the other lanes are 0."""
    kind, suffix = _stored_as(pointer)
    place, items = _place(b, pointer, index, kind), cgutils.alloca_once(b, kind)
    with b.if_else(b.icmp_signed(">=", count, _I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(b.load(place, align=2), items)
        with part:
            b.store(_llvm(b, f"llvm.masked.load.{suffix}", kind, place, _I32(2), _first(b, count), kind(None)), items)
    return b.load(items) if kind is _FLOATS else _high(b, b.zext(b.load(items), _WORDS))


@instruction(types.void)
def store(b: Any, pointer: Any, index: Any, count: Any, x: Any) -> None:
    """At most `count` items. To bfloat16, ties round away from zero, which takes the fewest instructions."""
    kind, suffix = _stored_as(pointer)
    if kind is _HALVES:
        x = b.trunc(b.lshr(b.add(b.bitcast(x, _WORDS), _WORDS([0x8000] * LANES)), _WORDS([16] * LANES)), _HALVES)
    place = _place(b, pointer, index, kind)
    with b.if_else(b.icmp_signed(">=", count, _I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(x, place, align=2)
        with part:
            _llvm(b, f"llvm.masked.store.{suffix}", ir.VoidType(), x, place, _I32(2), _first(b, count))


@instruction(vector)
def words(b: Any, pointer: Any, index: Any) -> Any:
    """A register's worth of bits as they lie: one float32 or two bfloat16 in each lane."""
    return b.load(_place(b, pointer, index, _FLOATS), align=2)


@instruction(types.int64)
def per_word(b: Any, pointer: Any) -> Any:
    return _I64(2 if pointer.type.pointee == _I16 else 1)


@instruction(vector)
def pair(b: Any, low: Any, high: Any) -> Any:
    """Words of two values each, from values that bfloat16 holds exactly."""
    return b.bitcast(b.or_(b.lshr(b.bitcast(low, _WORDS), _WORDS([16] * LANES)), b.bitcast(high, _WORDS)), _FLOATS)


@instruction(vector)
def splat(b: Any, value: Any) -> Any:
    return _each(b, value if value.type == ir.FloatType() else b.fptrunc(value, ir.FloatType()))


def _multiply_add(b: Any, x: Any, y: Any, total: Any) -> Any:
    return _llvm(b, f"llvm.fmuladd.v{LANES}f32", _FLOATS, x, y, total)


multiply_add = instruction(vector)(_multiply_add)
add = instruction(vector)(lambda b, x, y: b.fadd(x, y))
multiply = instruction(vector)(lambda b, x, y: b.fmul(x, y))


@instruction(vector)
def multiply_add_words(b: Any, like: Any, x: Any, y: Any, total: Any) -> Any:
    """For words of the items that `like` points to. Of bfloat16, both products in a lane are added."""
    if like.type.pointee != _I16:
        return _multiply_add(b, x, y, total)
    for name in (name for feature, name in _PAIR_PRODUCTS.items() if feature in FEATURES):
        return _llvm(b, name, _FLOATS, total, *(b.bitcast(v, ir.VectorType(_BFloat(), 2 * LANES)) for v in (x, y)))
    x, y = b.bitcast(x, _WORDS), b.bitcast(y, _WORDS)
    highs = (b.bitcast(b.and_(v, _WORDS([-0x10000] * LANES)), _FLOATS) for v in (x, y))
    return _multiply_add(b, _high(b, x), _high(b, y), _multiply_add(b, *highs, total))  # type: ignore[call-arg]


@instruction(vector)
def at_least(b: Any, x: Any, floor: Any) -> Any:
    """NaN stays NaN."""
    return b.select(b.fcmp_ordered("<", x, floor), floor, x)


@instruction(vector)
def where_positive(b: Any, test: Any, x: Any) -> Any:
    return b.select(b.fcmp_ordered(">", test, _FLOATS(None)), x, _FLOATS(None))


@instruction(vector)
def first(b: Any, x: Any, count: Any) -> Any:
    """With zeros after `count` lanes."""
    return b.select(_first(b, count), x, _FLOATS(None))


@instruction(types.UniTuple(vector, 2))
def unzip(b: Any, x: Any, y: Any) -> Any:
    """The even and the odd items of `x` followed by `y`."""
    return cgutils.pack_array(b, [b.shuffle_vector(x, y, _WORDS(list(range(k, 2 * LANES, 2)))) for k in (0, 1)])


@instruction(vector)
def interleave(b: Any, x: Any, y: Any) -> Any:
    """The first halves of `x` and `y`, in turns."""
    return b.shuffle_vector(x, y, _WORDS([lane // 2 + lane % 2 * LANES for lane in range(LANES)]))


@instruction(types.void)
def add_totals(b: Any, out: Any, tile: Any) -> None:
    """Add the sum of each of a tile's registers to `out`, which is `[VECTORS, OUTS]`."""
    four = ir.VectorType(ir.FloatType(), 4)

    def pick(x: Any, y: Any, lanes: list[int]) -> Any:
        return b.shuffle_vector(x, y, ir.VectorType(_I32, len(lanes))(lanes))

    def neighbours(x: Any, y: Any) -> Any:
        """Within each four lanes, the two pairs' sums of `x` and then of `y`."""
        evens = [lane // 4 * 4 + lane % 2 * 2 + lane % 4 // 2 * LANES for lane in range(LANES)]
        return b.fadd(pick(x, y, evens), pick(x, y, [lane + 1 for lane in evens]))

    for v, o in product(range(VECTORS), range(0, OUTS, 4)):
        rows = [b.load(b.gep(tile, [_I64((o + row) * VECTORS + v)])) for row in range(4)]
        sums = neighbours(neighbours(*rows[:2]), neighbours(*rows[2:]))
        place = _place(b, out, _I64(v * OUTS + o), four)
        quarters = (pick(sums, sums, list(range(lane, lane + 4))) for lane in range(0, LANES, 4))
        b.store(reduce(b.fadd, quarters, b.load(place, align=4)), place, align=4)


@instruction(types.float32)
def total(b: Any, x: Any) -> Any:
    for half in (LANES >> level for level in range(1, LANES.bit_length())):
        x = b.fadd(x, b.shuffle_vector(x, x, _WORDS([lane ^ half for lane in range(LANES)])))
    return b.extract_element(x, _I32(0))


@instruction(types.CPointer(vector))
def registers(b: Any) -> Any:
    """Room for a tile. LLVM keeps it in registers once it has unrolled the loops that index it."""
    return cgutils.alloca_once(b, _FLOATS, OUTS * VECTORS)


@instruction(types.void)
def prefetch(b: Any, pointer: Any, index: Any) -> None:
    """A hint, which is harmless at any address."""
    _llvm(b, "llvm.prefetch.p0", ir.VoidType(), _place(b, pointer, index, ir.IntType(8)), _I32(0), _I32(2), _I32(1))


@intrinsic
def pointer(_: Any, place: Any, item: Any) -> Any:
    """To items of the NumPy type `item`, from an address or another pointer."""
    kind = types.CPointer(item.dtype)

    def emit(context: Any, b: Any, _: Any, values: Any) -> Any:
        return (b.bitcast if isinstance(place, types.CPointer) else b.inttoptr)(values[0], context.get_value_type(kind))

    return kind(place, item), emit


@jitable
def floats(place: Any) -> Pointer:
    return pointer(place, np.float32)


@intrinsic
def moved(_: Any, start: Any, items: Any) -> Any:
    return start(start, types.int64), lambda _, b, __, values: b.gep(values[0], [values[1]])


@intrinsic
def record(_: Any, address: Any, fields: Any, item: Any) -> Any:
    """The named tuple `fields`, from integers of the NumPy type `item`."""
    kind = types.NamedUniTuple(types.int64, len(fields.instance_class._fields), fields.instance_class)

    def emit(context: Any, b: Any, _: Any, values: Any) -> Any:
        start = b.inttoptr(values[0], context.get_value_type(item.dtype).as_pointer())
        return cgutils.pack_array(b, [b.sext(b.load(b.gep(start, [_I64(k)])), _I64) for k in range(len(kind))])

    return kind(types.int64, fields, item), emit

"""The steps of the CPU kernel that are written in portable LLVM IR.

numba's cache depends on kernel.py only, so an edit here needs a new revision number there.
"""

from typing import Any

import numba.extending
from llvmlite import ir
from numba import types
from numba.core import cgutils

LANES = 16

# Callers omit the first argument, numba's typing context.
intrinsic: Any = numba.extending.intrinsic


@intrinsic
def decode_lanes(
    _: Any, codes: Any, table: Any, values: Any, start: Any, zero: Any, scale: Any
) -> Any:
    """Look up, shift and scale LANES values from `start` as one vector, which LLVM does not find.

    An entry of `table` holds the values of one byte: one float32, or two.
    """
    per_byte = table.dtype.bitwidth // 32

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        codes, table, values = _get_data_pointers(context, builder, signature, arguments[:3])
        start, zero, scale = arguments[3:]
        floats, lane = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32)

        def broadcast_scalar(scalar: Any) -> Any:
            first = builder.insert_element(floats(ir.Undefined), scalar, lane(0))
            return builder.shuffle_vector(first, first, ir.VectorType(lane, LANES)(None))

        codes = builder.gep(codes, [builder.udiv(start, start.type(per_byte))])
        entries = ir.VectorType(table.type.pointee, LANES // per_byte)(ir.Undefined)
        for i in range(LANES // per_byte):
            # Loads are the bottleneck, so one load reads eight bytes.
            if i % 8 == 0:
                word_address = builder.bitcast(
                    builder.gep(codes, [lane(i)]), start.type.as_pointer()
                )
                word = builder.load(word_address, align=1)
            code = builder.and_(builder.lshr(word, word.type(i % 8 * 8)), word.type(255))
            entry = builder.load(builder.gep(table, [code]))
            entries = builder.insert_element(entries, entry, lane(i))
        shifted = builder.fsub(builder.bitcast(entries, floats), broadcast_scalar(zero))
        address = builder.bitcast(builder.gep(values, [start]), floats.as_pointer())
        builder.store(builder.fmul(shifted, broadcast_scalar(scale)), address, align=4)

    return types.void(codes, table, values, types.intp, types.float32, types.float32), generate_ir


@intrinsic
def has_byte_shuffle(_: Any) -> Any:
    """Whether `look_up_lanes` can be used on the CPU that the kernel is compiled for."""

    def generate_ir(context: Any, *_: Any) -> Any:
        return context.get_constant(types.boolean, _has_ssse3(context))

    return types.boolean(), generate_ir


@intrinsic
def look_up_lanes(_: Any, codes: Any, tables: Any, index: Any, rounded: Any, start: Any) -> Any:
    """Look up LANES four-bit codes from `start` in the three rows of bytes of `tables[index]`.

    Two rows give the low and high bytes of `rounded`. Returns the sum of the third row's items.
    """

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte, lane = ir.IntType(8), ir.IntType(32)
        if not _has_ssse3(context):  # LLVM has no portable shuffle with variable indices.
            return lane(0)
        codes, tables, index, rounded, start = (
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(signature.args, arguments, strict=True)
        )

        def load_bytes(data: Any, offset: Any, count: int) -> Any:
            pointer_type = ir.VectorType(byte, count).as_pointer()
            return builder.load(builder.bitcast(builder.gep(data, [offset]), pointer_type), align=1)

        def interleave_items(even: Any, odd: Any) -> Any:
            count = even.type.count
            order = [i // 2 + i % 2 * count for i in range(2 * count)]
            return builder.shuffle_vector(even, odd, ir.VectorType(lane, 2 * count)(order))

        def call_llvm(name: str, result_type: Any, *operands: Any) -> Any:
            kind = ir.FunctionType(result_type, [operand.type for operand in operands])
            function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
            return builder.call(function, operands)

        packed = load_bytes(codes, builder.lshr(start, start.type(1)), LANES // 2)
        nibbles = interleave_items(
            builder.and_(packed, packed.type(15)), builder.lshr(packed, packed.type(4))
        )
        table = builder.gep(tables, [builder.mul(index, index.type(3 * LANES))])
        low, high, terms = (
            call_llvm("x86.ssse3.pshuf.b.128", nibbles.type, row, nibbles)
            for row in [load_bytes(table, lane(i * LANES), LANES) for i in range(3)]
        )
        halves = interleave_items(low, high)
        address = builder.bitcast(builder.gep(rounded, [start]), halves.type.as_pointer())
        builder.store(halves, address, align=2)
        terms = builder.zext(terms, ir.VectorType(lane, LANES))
        return call_llvm(f"vector.reduce.add.v{LANES}i32", lane, terms)

    return types.int32(codes, tables, types.intp, rounded, types.intp), generate_ir


@intrinsic
def convert_to_float(_: Any, item: Any) -> Any:
    """Return a float32 unchanged, or the value of the bits of a BF16."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if item == types.float32:
            return arguments[0]
        word = builder.zext(arguments[0], ir.IntType(32))
        return builder.bitcast(builder.shl(word, word.type(16)), ir.FloatType())

    return types.float32(item), generate_ir


@intrinsic
def round_lanes(_: Any, values: Any, rounded: Any, start: Any) -> Any:
    """Round LANES values from `start` to BF16: all but NaN to nearest even, with -0 as 0."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        words, halves = (ir.VectorType(ir.IntType(bits), LANES) for bits in (32, 16))
        rows = _get_data_pointers(context, builder, signature, arguments[:2])
        source, target = (builder.gep(row, [arguments[2]]) for row in rows)
        bits = builder.load(builder.bitcast(source, words.as_pointer()), align=4)
        is_odd = builder.and_(builder.lshr(bits, words(16)), words(1))
        bits = builder.add(bits, builder.add(is_odd, words(0x7FFF)))
        high_half = builder.trunc(builder.lshr(bits, words(16)), halves)
        high_half = builder.select(
            builder.icmp_unsigned("==", high_half, halves(0x8000)), halves(0), high_half
        )
        builder.store(high_half, builder.bitcast(target, halves.as_pointer()), align=2)

    return types.void(values, rounded, types.intp), generate_ir


@intrinsic
def prefetch_item(_: Any, data: Any, index: Any) -> Any:
    """Start to load data[index] into the cache. An index out of bounds is ignored."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (start,) = _get_data_pointers(context, builder, signature, arguments[:1])
        address, flag = builder.gep(start, [arguments[1]]), ir.IntType(32)
        ir_type = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, ir_type, "llvm.prefetch.p0")
        builder.call(function, [address, flag(0), flag(0), flag(1)])

    return types.void(data, types.intp), generate_ir


def _has_ssse3(context: Any) -> bool:
    _, _, features = context.codegen().magic_tuple()
    return "+ssse3" in features.split(",")


def _get_data_pointers(context: Any, builder: Any, signature: Any, arrays: Any) -> list[Any]:
    """Return pointers to the data of `arrays`, which are the first arguments of an intrinsic."""
    pairs = zip(signature.args, arrays, strict=False)
    return [context.make_array(ir_type)(context, builder, array).data for ir_type, array in pairs]

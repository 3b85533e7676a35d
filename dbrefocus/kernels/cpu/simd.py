"""A fixed-width float32 SIMD vector type for Numba, and its intrinsics.

LLVM cannot auto-vectorise a scatter, so the CPU kernels use explicit vectors. The IR is portable:
LLVM lowers it to AVX-512, AVX2 or NEON. Offsets count floats and are not bounds-checked. Complex
numbers are interleaved real and imaginary lanes.

Each `@intrinsic` takes Numba's typing context first, which callers omit. It receives its arguments'
types, and returns a signature and a code generator.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from dbrefocus.kernels.cpu.compile import jit_inline
from dbrefocus.kernels.table import FRACTION_BITS

type Lowering = tuple[Any, Callable[..., Any]]

LANES = 16  # floats, or eight complex numbers
#: The floats in two registers. Four accumulators of this width saturate the multiply-add units.
WIDE_LANES = 32 if get_host_cpu_features().get("avx512f") else 16
_SIGN_BIT = -(2**31)  # of a float32, as an int32


class Vector(types.Type):
    """The Numba type of a vector of `lanes` float32 values."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.llvm_type = ir.VectorType(ir.FloatType(), lanes)
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm_type)


def _emit_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, llvm_type: Any
) -> Any:
    """Return a pointer to an `llvm_type` at `offset` items into `array`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), llvm_type.as_pointer())


def _emit_shuffle(builder: Any, first: Any, lane_indices: list[int], second: Any = None) -> Any:
    """Return the lanes `lane_indices` of `first`, or of `first` and `second` concatenated."""
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lane_indices)), lane_indices)
    return builder.shuffle_vector(first, first if second is None else second, mask)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, count: Any, lanes: Any) -> Lowering:
    """Read `count` floats and repeat them over `lanes` lanes. Both are compile-time constants."""
    source_type = Vector(count.literal_value)
    result_type = Vector(lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _emit_pointer(context, builder, array, args[0], args[1], source_type.llvm_type)
        lane_indices = [lane % source_type.lanes for lane in range(result_type.lanes)]
        return _emit_shuffle(builder, builder.load(pointer, align=4), lane_indices)

    return result_type(array, types.intp, count, lanes), generate_code


def _make_store(accumulate: bool) -> Any:
    @intrinsic
    def store_vector(_: Any, array: Any, offset: Any, vector: Vector) -> Lowering:
        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
            pointer = _emit_pointer(context, builder, array, args[0], args[1], vector.llvm_type)
            value = args[2]
            if accumulate:
                value = builder.fadd(builder.load(pointer, align=4), value, flags=["contract"])
            builder.store(value, pointer, align=4)

        return types.void(array, types.intp, vector), generate_code

    return store_vector


#: store(array, offset, vector) overwrites the floats at `offset`.
store = _make_store(accumulate=False)
#: accumulate_vector(array, offset, vector) adds to the floats at `offset`.
accumulate_vector = _make_store(accumulate=True)


def _register_operator(operation: Callable[..., Any], instruction: str) -> None:
    """Lower a binary operator on vectors of equal width to an LLVM instruction that may fuse."""

    @type_callable(operation)
    def infer_type(_: Any) -> Callable[..., Any]:
        return lambda a, b: a if isinstance(a, Vector) and a == b else None

    @lower_builtin(operation, Vector, Vector)
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args, flags=["contract"])


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")


@intrinsic(prefer_literal=True)
def load_strided(_: Any, array: Any, offset: Any, stride: Any, count: Any) -> Lowering:
    """Fill `LANES` lanes from segments of `count` floats that start `stride` floats apart."""
    segment_type = Vector(count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = _emit_segment_pointers(context, builder, array, args, segment_type)
        segments = [builder.load(pointer, align=4) for pointer in pointers]
        while len(segments) > 1:  # concatenate pairwise
            lane_indices = list(range(2 * segments[0].type.count))
            segments = [
                _emit_shuffle(builder, low, lane_indices, high)
                for low, high in zip(segments[::2], segments[1::2], strict=True)
            ]
        return segments[0]

    return Vector(LANES)(array, types.intp, types.intp, count), generate_code


@intrinsic(prefer_literal=True)
def store_strided(
    _: Any, array: Any, offset: Any, stride: Any, count: Any, vector: Vector
) -> Lowering:
    """Write `vector` as segments of `count` floats that start `stride` floats apart."""
    segment_type = Vector(count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = _emit_segment_pointers(context, builder, array, args, segment_type)
        for index, pointer in enumerate(pointers):
            lane_indices = list(range(index * segment_type.lanes, (index + 1) * segment_type.lanes))
            builder.store(_emit_shuffle(builder, args[4], lane_indices), pointer, align=4)

    return types.void(array, types.intp, types.intp, count, vector), generate_code


def _emit_segment_pointers(
    context: Any, builder: Any, array_type: Any, args: Any, segment_type: Vector
) -> list[Any]:
    array, start, stride = args[:3]
    pointers = []
    for index in range(LANES // segment_type.lanes):
        offset = builder.add(start, builder.mul(stride, stride.type(index)))
        pointers.append(
            _emit_pointer(context, builder, array_type, array, offset, segment_type.llvm_type)
        )
    return pointers


def _make_deinterleave(is_inverse: bool) -> Any:
    @intrinsic(prefer_literal=True)
    def permute_segments(_: Any, a: Vector, b: Vector, count: Any) -> Lowering:
        lanes = range(2 * a.lanes)
        result_type = types.UniTuple(a, 2)
        permutation = sorted(lanes, key=lambda lane: lane // count.literal_value % 2)
        if is_inverse:
            permutation = [permutation.index(lane) for lane in lanes]

        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            low = _emit_shuffle(builder, args[0], permutation[: a.lanes], args[1])
            high = _emit_shuffle(builder, args[0], permutation[a.lanes :], args[1])
            return context.make_tuple(builder, result_type, [low, high])

        return result_type(a, b, count), generate_code

    return permute_segments


#: deinterleave(a, b, count) returns the even and the odd segments of `count` floats in (a, b).
deinterleave = _make_deinterleave(is_inverse=False)
#: The inverse of `deinterleave`.
interleave = _make_deinterleave(is_inverse=True)


@intrinsic(prefer_literal=True)
def compute_slot_offsets(
    _: Any,
    out: Any,
    out_offset: Any,
    delay: Any,
    transmit_offset: Any,
    receive_offset: Any,
    slots_per_pair: Any,
    lanes: Any,
) -> Lowering:
    """Write one pixel's float offsets for 4 x 4 pairs: 16 into the slots, then 16 into the taps.

    A pair's delay is one of the four at `delay[transmit_offset]` plus one of the four at
    `delay[receive_offset]`. Each pair has `slots_per_pair` slots of `lanes` floats.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        int32 = ir.IntType(32)
        int32x4 = ir.VectorType(int32, 4)
        int32x16 = ir.VectorType(int32, 16)
        out_array, out_start, delay_array, tx_start, rx_start, slot_count, _ = args

        def load_delays(start: Any) -> Any:
            pointer = _emit_pointer(context, builder, delay, delay_array, start, int32x4)
            return builder.load(pointer, align=4)

        tx_delays = load_delays(tx_start)
        rx_delays = load_delays(rx_start)
        pair_delays = builder.add(
            _emit_shuffle(builder, tx_delays, [pair // 4 for pair in range(16)]),
            _emit_shuffle(builder, rx_delays, [pair % 4 for pair in range(16)]),
        )
        stride = builder.insert_element(int32x4(None), builder.trunc(slot_count, int32), int32(0))
        strides = _emit_shuffle(builder, stride, [0] * 16)
        first_slots = builder.mul(strides, int32x16(list(range(16))))
        slots = builder.add(builder.lshr(pair_delays, int32x16(FRACTION_BITS)), first_slots)
        fractions = builder.and_(pair_delays, int32x16((1 << FRACTION_BITS) - 1))
        for shift, indices in ((0, slots), (16, fractions)):
            float_offsets = builder.mul(indices, int32x16(lanes.literal_value))
            offset = builder.add(out_start, out_start.type(shift))
            pointer = _emit_pointer(context, builder, out, out_array, offset, int32x16)
            builder.store(float_offsets, pointer, align=4)

    signature = types.void(out, types.intp, delay, types.intp, types.intp, types.intp, lanes)
    return signature, generate_code


@intrinsic(prefer_literal=True)
def broadcast_component(_: Any, vector: Vector, component_index: Any) -> Lowering:
    """Copy the real (0) or the imaginary (1) part of each complex number to both of its lanes."""
    lane_indices = [lane & ~1 | component_index.literal_value for lane in range(vector.lanes)]

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_shuffle(builder, args[0], lane_indices)

    return vector(vector, component_index), generate_code


def _make_signed_permutation(lane_xor: int, negate: tuple[bool, bool]) -> Any:
    """Return an intrinsic that permutes and negates the two parts of each complex number.

    Args:
        lane_xor: 1 swaps the real and the imaginary part, and 0 does not.
        negate: Whether to negate the result's real and imaginary part.
    """

    @intrinsic
    def permute_components(_: Any, vector: Vector) -> Lowering:
        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            lane_indices = [lane ^ lane_xor for lane in range(vector.lanes)]
            permuted = _emit_shuffle(builder, args[0], lane_indices)
            # Flipping the sign bit needs no floating-point multiplication.
            bits_type = ir.VectorType(ir.IntType(32), vector.lanes)
            sign_mask = bits_type([_SIGN_BIT * flag for flag in negate] * (vector.lanes // 2))
            bits = builder.xor(builder.bitcast(permuted, bits_type), sign_mask)
            return builder.bitcast(bits, vector.llvm_type)

        return vector(vector), generate_code

    return permute_components


multiply_by_i = _make_signed_permutation(1, (True, False))
conjugate = _make_signed_permutation(0, (False, True))
swap_real_imaginary = _make_signed_permutation(1, (False, False))


@intrinsic(prefer_literal=True)
def broadcast_scalar(_: Any, value: Any, lanes: Any) -> Lowering:
    """Return a vector with `value` in each of its `lanes` lanes."""
    result_type = Vector(lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = builder.insert_element(result_type.llvm_type(None), args[0], ir.IntType(32)(0))
        return _emit_shuffle(builder, vector, [0] * result_type.lanes)

    return result_type(types.float32, lanes), generate_code


@jit_inline
def multiply_complex(a: Any, b: Any) -> Any:
    """Return the elementwise complex product of two vectors."""
    return a * broadcast_component(b, 0) + multiply_by_i(a) * broadcast_component(b, 1)


@jit_inline
def load_partial(array: Any, offset: int, count: int, scratch: Any) -> Any:
    """Read at most `count` floats into a zero-padded vector. `scratch` has `LANES` floats."""
    if count >= LANES:
        return load(array, offset, LANES, LANES)
    store(scratch, 0, broadcast_scalar(0, LANES))
    for lane in range(count):
        scratch[lane] = array[offset + lane]
    return load(scratch, 0, LANES, LANES)


@jit_inline
def store_partial(array: Any, offset: int, count: int, scratch: Any, vector: Any) -> None:
    """Write at most `count` lanes of `vector`. `scratch` has `LANES` floats."""
    if count >= LANES:
        store(array, offset, vector)
    else:
        store(scratch, 0, vector)
        for lane in range(count):
            array[offset + lane] = scratch[lane]

"""Vectors and pointers for Numba, which has neither. With `microkernels` and `transforms`, this is all of the LLVM."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from plainnet.kernels.target import INT16_PRODUCT, LANES

type Floats = Any
"""A float32 tensor in Python, and a pointer to its first element in a kernel."""
type Vector = Any
"""LANES floats in a register, with +, -, * and /."""

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
VECTOR = ir.VectorType(ir.FloatType(), LANES)
INTEGERS = ir.VectorType(INT32, LANES)
PAIRS = ir.VectorType(ir.IntType(16), 2 * LANES)


class _VectorType(types.Type):
    pass


vector_type = _VectorType(f"float32x{LANES}")
floats_type = types.CPointer(types.float32)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which writes LLVM, callable from kernels with this signature.

    A parameter of `int` takes a constant, which `emit` gets as a Python number. One of `Any` takes any type.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def resolve(context: Any, *arguments: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                def as_asked(value: Any, given: Any, asked: Any) -> Any:
                    if asked is int:
                        return given.literal_value
                    return value if asked is Any else context.cast(builder, value, given, asked)

                return emit(builder, *map(as_asked, cgutils.unpack_tuple(builder, packed[0]), arguments, parameters))

            return result(types.StarArgTuple.from_types(arguments)), generate

        return intrinsic(prefer_literal=int in parameters)(resolve)

    return define


def emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def emit_load(builder: Any, pointer: Any) -> Any:
    return builder.load(builder.bitcast(pointer, VECTOR.as_pointer()), align=4)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, VECTOR.as_pointer()), align=4)


def emit_shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(INT32, LANES), lanes))


def emit_splat(builder: Any, scalar: Any) -> Any:
    first_lane = builder.insert_element(VECTOR(None), scalar, INT32(0))
    return emit_shuffle(builder, first_lane, first_lane, [0] * LANES)


def emit_multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, left, right, addend)


def emit_pair_multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """In each lane, the int32 `addend` plus the products of the two int16 that `left` and `right` hold there."""
    name = f"llvm.x86.{INT16_PRODUCT}"
    if "vpdpwssd" not in name:
        return builder.add(
            addend, emit_call(builder, name, INTEGERS, *(builder.bitcast(v, PAIRS) for v in (left, right)))
        )
    kind = PAIRS if binding.llvm_version_info[0] >= 22 else INTEGERS  # where LLVM changed the operands' type
    return emit_call(builder, name, INTEGERS, addend, *(builder.bitcast(v, kind) for v in (left, right)))


load = instruction(vector_type, floats_type)(emit_load)
store = instruction(types.void, floats_type, vector_type)(emit_store)
splat = instruction(vector_type, types.float32)(emit_splat)
multiply_add = instruction(vector_type, vector_type, vector_type, vector_type)(emit_multiply_add)


@instruction(vector_type, vector_type, vector_type, vector_type, vector_type)
def where_above(builder: Any, value: Any, bound: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` in lanes where `value` exceeds `bound` or is NaN. PyTorch's ReLU and max pool choose the same way."""
    above = builder.or_(builder.fcmp_ordered(">", value, bound), builder.fcmp_unordered("uno", value, value))
    return builder.select(above, chosen, otherwise)


@instruction(vector_type, vector_type)
def square_root(builder: Any, value: Any) -> Any:
    return emit_call(builder, f"llvm.sqrt.v{LANES}f32", VECTOR, value)


@instruction(vector_type, floats_type)
def load_int16(builder: Any, pointer: Any) -> Any:
    """LANES of them, from the place of half as many floats."""
    shorts = builder.bitcast(pointer, ir.VectorType(ir.IntType(16), LANES).as_pointer())
    return builder.sitofp(builder.load(shorts, align=2), VECTOR)


@instruction(types.boolean, vector_type, vector_type, vector_type)
def all_between(builder: Any, value: Any, low: Any, high: Any) -> Any:
    inside = builder.and_(builder.fcmp_ordered(">", value, low), builder.fcmp_ordered("<", value, high))
    return emit_call(builder, f"llvm.vector.reduce.and.v{LANES}i1", ir.IntType(1), inside)


@instruction(types.int64, vector_type, vector_type)
def count_above(builder: Any, value: Any, bound: Any) -> Any:
    """The number of lanes in which `value` exceeds `bound`."""
    mask = builder.bitcast(builder.fcmp_ordered(">", value, bound), ir.IntType(LANES))
    return builder.ctpop(builder.zext(mask, INT64))


@instruction(vector_type, vector_type)
def sum_across(builder: Any, value: Any) -> Any:
    """The sum of all lanes, in every lane."""
    for bit in range(LANES.bit_length() - 1):
        value = builder.fadd(value, emit_shuffle(builder, value, value, [lane ^ (1 << bit) for lane in range(LANES)]))
    return value


@instruction(vector_type, vector_type, vector_type)
def pair(builder: Any, first: Any, second: Any) -> Any:
    """The lowest 16 bits of each, side by side."""
    low, high = (builder.bitcast(value, INTEGERS) for value in (first, second))
    joined = builder.or_(builder.and_(low, INTEGERS([0xFFFF] * LANES)), builder.shl(high, INTEGERS([16] * LANES)))
    return builder.bitcast(joined, VECTOR)


@instruction(floats_type, types.int64)
def floats_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.FloatType().as_pointer())


@instruction(types.int64, types.CPointer(types.int64), types.int64)
def take_ticket(builder: Any, counters: Any, index: Any) -> Any:
    """Add one to a counter that threads share, and return its earlier value."""
    return builder.atomic_rmw("add", builder.gep(counters, [index]), INT64(1), "monotonic")


@instruction(types.boolean, floats_type)
def is_given(builder: Any, pointer: Any) -> Any:
    """False for what was None in Python."""
    return cgutils.is_not_null(builder, pointer)


@instruction(types.void, types.int64, Any, types.int64, floats_type)
def call(builder: Any, address: Any, job: Any, task: Any, scratch: Any) -> None:
    """Do a task of the kernel at `address`. `job` is the job itself, or its address."""
    if job.type != INT64:
        job = builder.ptrtoint(cgutils.alloca_once_value(builder, job), INT64)
    kind = ir.FunctionType(ir.VoidType(), [INT64, INT64, scratch.type])
    builder.call(builder.inttoptr(address, kind.as_pointer()), [job, task, scratch])


def _define_operator(symbol: Any, left_type: Any, right_type: Any, emit: Callable[..., Any]) -> None:
    apply = instruction(left_type, left_type, right_type)(emit)

    @overload(symbol)
    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba wants the same annotations as on the lambda
        return (lambda left, right: apply(left, right)) if (left, right) == (left_type, right_type) else None


_define_operator(operator.add, vector_type, vector_type, ir.IRBuilder.fadd)
_define_operator(operator.sub, vector_type, vector_type, ir.IRBuilder.fsub)
_define_operator(operator.mul, vector_type, vector_type, ir.IRBuilder.fmul)
_define_operator(operator.truediv, vector_type, vector_type, ir.IRBuilder.fdiv)
_define_operator(operator.add, floats_type, types.int64, lambda builder, start, offset: builder.gep(start, [offset]))

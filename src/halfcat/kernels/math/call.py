"""Compiled: what every math builtin does with its arguments and its result.

A builtin is called as ``builtin(operation, out, arguments)``, where ``operation`` is the address of an
``OperationInfo``. Its ``self`` is the address of a ``BackendCalls``. It returns the result, or a status
and then has written nothing.
"""

from ctypes import POINTER, Structure, c_int64
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.build import kind_of, new_axes, wrap_axis
from halfcat.core.modes import CUT
from halfcat.core.shapes import NO_AXIS
from halfcat.core.status import EMPTY, FAILED, NO_MEMORY, OK, UNSUPPORTED, UNSUPPORTED_DTYPE, UNSUPPORTED_OUT
from halfcat.core.table import (
    BFLOAT16,
    FLOAT16,
    MAX_RANK,
    WIDTH_MASK,
    View,
    words,
)
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, primitive, words_at
from halfcat.jit.system import (
    as_object,
    as_tuple,
    box,
    call,
    clear_error,
    decref,
    error_is_set,
    extern,
    imax,
    imin,
    incref,
    int_type,
    new_tuple,
    none,
    symbol,
    unbox,
)
from halfcat.kernels.math.iterator import OPERANDS, TARGET, TensorIterator, append
from halfcat.kernels.math.state import HALF_KINDS, BackendCalls, Kernel, OperationInfo
from halfcat.kernels.simd.lanes import DOUBLE, number, rounded, to_doubles
from halfcat.kernels.simd.vectors import integers
from halfcat.runtime.pool import pooled_bytes

#: No array has this many elements, but a broadcast can claim to. Costs and bytes below it cannot overflow.
MAX_ELEMENTS = 1 << 54
#: The dtype code of a view that stands for a Python number.
NUMBER = 0
INFINITY = 0x7FF << 52  # as float64 bits


class Call(Structure):
    _fields_ = (
        ("backend", POINTER(BackendCalls)),
        ("operation", POINTER(OperationInfo)),
        *words("flags"),  # the operation's
        *words("out", "result"),  # `out` is 0 if none was given
        *words("dtype_code", "kind"),  # of the half inputs
        ("kernel", POINTER(Kernel)),
        ("views", View * OPERANDS),
        # For a view that stands for a Python number: its float64 bits, and its bits once rounded to `kind`.
        ("numbers", c_int64 * OPERANDS),
        ("halves", c_int64 * OPERANDS),
    )


new_call = on_stack(Call)
float_type, bool_type, true = symbol("PyFloat_Type"), symbol("PyBool_Type"), symbol("_Py_TrueStruct")
item_of = extern("PyObject_GetItem")


@primitive
def float_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The float64 bits of a Python number."""
    convert = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(DOUBLE, [WORD]), "PyFloat_AsDouble"
    )
    return builder.bitcast(builder.call(convert, [value]), WORD)


def _by_kind(build: Any) -> Any:
    def either(builder: ir.IRBuilder, word: ir.Value, kind: ir.Value) -> ir.Value:
        is_float16 = builder.icmp_signed("==", kind, WORD(FLOAT16))
        return builder.select(is_float16, build(builder, word, FLOAT16), build(builder, word, BFLOAT16))

    return primitive(either)


@_by_kind
def half_bits(builder: ir.IRBuilder, word: ir.Value, kind: int) -> ir.Value:
    return builder.zext(
        builder.bitcast(rounded(builder, number(builder, word, 1), kind), ir.IntType(16)), WORD
    )


@_by_kind
def double_bits(builder: ir.IRBuilder, word: ir.Value, kind: int) -> ir.Value:
    raw = builder.bitcast(builder.trunc(word, ir.IntType(16)), integers(2, 1))
    return builder.bitcast(to_doubles(builder, raw, kind), WORD)


@compiled
def is_number(value: int) -> bool:
    """Whether it is a Python float, bool or int, which takes the dtype of the arrays that it meets."""
    kind = as_object(value).type
    return kind == float_type() or kind == int_type() or kind == bool_type()


@compiled
def read_array(job: Call, view: View, value: int) -> int:
    status = call(job.backend.describe, value, view, 0)
    if status != OK or view.rank > MAX_RANK:
        return status if status else UNSUPPORTED
    for d in range(view.rank):
        if view.sizes[d] == 0:
            return EMPTY
    return OK


@compiled
def read_halves(job: Call, view: View, value: int) -> int:
    """Describe an input, which must have the same half dtype as those before it."""
    status = read_array(job, view, value)
    if status != OK:
        return status
    kind = kind_of(view.dtype_code)
    if (kind != FLOAT16 and kind != BFLOAT16) or (job.dtype_code and job.dtype_code != view.dtype_code):
        return UNSUPPORTED_DTYPE
    job.dtype_code, job.kind = view.dtype_code, kind
    return OK


@compiled
def read_indices(job: Call, view: View, value: int) -> int:
    status = read_array(job, view, value)
    return UNSUPPORTED_DTYPE if status == OK and view.dtype_code != job.backend.int64 else status


@compiled
def read_number(job: Call, slot: int, value: int) -> int:
    """Make a view of rank 0 stand for a Python number. A half input must have been read.

    None is a missing bound of ``clamp``: minus infinity in the second slot, and infinity in the third.
    """
    view = job.views[slot]
    job.numbers[slot] = float_bits(value) if value != none() else INFINITY | (slot == 2) << 63
    job.halves[slot] = half_bits(job.numbers[slot], job.kind)
    view.address, view.dtype_code, view.rank = address_of(job.halves) + 8 * slot, NUMBER, 0
    return FAILED if error_is_set() else OK


@compiled
def read_axis(value: int, rank: int) -> int:
    """A Python int as an axis counted from the front, or NO_AXIS."""
    if as_object(value).type != int_type():
        return NO_AXIS
    dim = unbox(value)
    if dim == -1 and error_is_set():
        clear_error()
        return NO_AXIS
    return wrap_axis(dim, rank)


@compiled
def step_of(view: View, d: int) -> int:
    """The stride in bytes, or 0 on an axis of size 1, which then broadcasts."""
    return view.strides[d] * view.unit if view.sizes[d] != 1 else 0


@compiled
def is_too_large(view: View) -> bool:
    elements = 1.0
    for d in range(view.rank):
        elements *= view.sizes[d]
    return elements > MAX_ELEMENTS


@compiled
def need(job: Call, variant: int) -> int:
    """Choose the call's kernel. The status names its slot if it has yet to be loaded."""
    slot = variant * HALF_KINDS + job.kind - FLOAT16
    job.kernel = address_of(job.operation.kernels[slot])
    return OK if job.kernel.main else ~slot


@compiled
def create(job: Call, view: View, dtype_code: int, rank: int, sizes: Any, order: Any) -> int:
    """A new array, described in ``view``, or 0. ``order`` lists its axes from the innermost out."""
    strides, count, bound = new_axes(), 1, 1.0
    for k in range(rank):
        strides[order[k]] = count
        count, bound = count * sizes[order[k]], bound * sizes[order[k]]
    if bound > MAX_ELEMENTS:
        return 0
    array = call(
        job.backend.create, dtype_code, rank, sizes, strides, pooled_bytes(count * (dtype_code & WIDTH_MASK))
    )
    if array:
        call(job.backend.describe, array, view, 0)
    return array


@compiled
def row_major(order: Any, rank: int) -> Any:
    for k in range(rank):
        order[k] = rank - 1 - k
    return order


@compiled
def make_target(job: Call, dtype_code: int, rank: int, sizes: Any, order: Any) -> int:
    """Make the result, or check that ``out`` will do for it."""
    view = job.views[TARGET]
    if job.out == 0:
        job.result = create(job, view, dtype_code, rank, sizes, order)
        return OK if job.result else NO_MEMORY
    if call(job.backend.describe, job.out, view, CUT) or view.dtype_code != dtype_code or view.rank != rank:
        return UNSUPPORTED_OUT
    for d in range(rank):
        if view.sizes[d] != sizes[d] or (sizes[d] > 1 and view.strides[d] == 0):
            return UNSUPPORTED_OUT
    incref(job.out)
    job.result = job.out
    return OK


@compiled
def address_range(view: View) -> tuple[int, int]:
    low, high = view.address, view.address + (view.dtype_code & WIDTH_MASK)
    for d in range(view.rank):
        distance = (view.sizes[d] - 1) * step_of(view, d)
        low, high = low + imin(distance, 0), high + imax(distance, 0)
    return low, high


@compiled
def meets_out(job: Call, view: View) -> bool:
    """Whether the range of an input's addresses meets that of ``out``."""
    if job.out == 0:
        return False
    (low, high), (out_low, out_high) = address_range(view), address_range(job.views[TARGET])
    return low < out_high and out_low < high


@compiled
def is_out(job: Call, view: View) -> bool:
    """Whether an input is ``out``, element for element."""
    target = job.views[TARGET]
    same = (
        view.address == target.address and view.dtype_code == target.dtype_code and view.rank == target.rank
    )
    for d in range(view.rank if same else 0):
        same &= view.sizes[d] == target.sizes[d] and step_of(view, d) == step_of(target, d)
    return same


@compiled
def open_iterator(iterator: TensorIterator, rank: int, sizes: Any) -> None:
    iterator.rank, iterator.staged, iterator.flat, iterator.width = 0, 0, 0, 2
    iterator.origin.stream = iterator.nested = 0
    for slot in range(OPERANDS):
        iterator.widths[slot] = 2
    for k in range(rank):
        append(iterator, sizes[rank - 1 - k])


@compiled
def bind(iterator: TensorIterator, slot: int, view: View) -> None:
    """Make a view an operand of an iterator that is not yet simplified, broadcasting it."""
    iterator.origin.operands[slot].at, iterator.origin.operands[slot].jump = view.address, 0
    iterator.widths[slot] = imax(view.dtype_code & WIDTH_MASK, 2)
    for k in range(view.rank):
        iterator.axes[k].steps[slot] = step_of(view, view.rank - 1 - k)


def as_builtin(work: Any) -> Any:
    """The builtin for ``work(job, arguments, count)``, which sets ``job.result`` and returns a status."""

    @compiled
    def builtin(backend: int, arguments: int, count: int) -> int:
        args, job = words_at(arguments), new_call()
        job.backend, job.operation, job.out = (
            unbox(backend),
            unbox(args[0]),
            args[1] if args[1] != none() else 0,
        )
        job.flags, job.result, job.dtype_code = job.operation.flags, 0, 0
        status = call(job.backend.blocked)
        if status == OK:
            status = work(job, as_tuple(args[2]).items, as_tuple(args[2]).size)
        if status == OK and job.out and call(job.backend.finish, job.out, 0):
            status = FAILED
        if status != OK:
            decref(job.result)
            if status == NO_MEMORY:
                clear_error()
            return 0 if status == FAILED else box(status)
        if job.out or not job.backend.has_scalars or job.views[TARGET].rank:
            return job.result
        nothing = new_tuple(0)
        scalar = item_of(job.result, nothing)
        decref(nothing)
        decref(job.result)
        return scalar

    return builtin

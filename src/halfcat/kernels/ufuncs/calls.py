"""Compiled: how NumPy reaches a ``Loop``, how a driver calls the original, and the floating-point flags."""

from collections.abc import Callable, Sequence
from ctypes import POINTER, Structure, c_int64, sizeof
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.table import words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, pointer_to, primitive, words_at
from halfcat.jit.system import atomic_load, atomic_or, call, ceil_div, extern, imin, memcpy
from halfcat.kernels.simd.lanes import whole_spans
from halfcat.kernels.simd.vectors import integers, load, offset, store
from halfcat.kernels.ufuncs.state import FE_ERRORS, MAX_LOOPS, OPERANDS, WIDTHS, Loop
from halfcat.runtime.state import Atomic

#: The most arguments that a replaced function needs.
ARGUMENTS = 6
#: Shorter rows go to NumPy's own ``argmax``, ``argmin`` and ``dot``.
SHORTEST = 32
#: Elements of a strided operand that are copied at a time. Trades calls against stack space.
STAGED = 512
#: Halves that fill the smallest vector register.
GATHERED = 8


class Call(Structure):
    """One call of an inner loop, with NumPy's names for its arguments."""

    _fields_ = (
        ("loop", POINTER(Loop)),
        *((name, POINTER(c_int64)) for name in ("args", "dimensions", "steps")),
        *words("context", "data"),
    )


class Parts(Structure):
    """A job that threads share. Flags belong to a thread, so each task hands over those that it raised."""

    _fields_ = (*words("function", "context", "count", "size"), ("errors", Atomic))


as_parts, new_parts, run_tasks = pointer_to(Parts), on_stack(Parts), extern("halfcat_run_tasks_nogil")
as_loop, as_call, new_call = pointer_to(Loop), pointer_to(Call), on_stack(Call)
new_operands = on_stack(c_int64, OPERANDS)
_test, _clear, _raise = (extern(f"fe{verb}except", 32) for verb in ("test", "clear", "raise"))


@compiled
def raised_errors() -> int:
    return _test(FE_ERRORS)


@compiled
def set_errors(errors: int) -> None:
    """Leave exactly these flags raised on this thread. Testing them costs a tenth of changing them."""
    raised = raised_errors()
    if raised & ~errors:
        _clear(raised & ~errors)
    if errors & ~raised:
        _raise(errors & ~raised)


@compiled
def run_task(address: int, task: int) -> int:
    parts = as_parts(address)
    set_errors(atomic_load(parts.errors))
    call(parts.function, parts.context, task * parts.size, imin((task + 1) * parts.size, parts.count))
    atomic_or(parts.errors, raised_errors())
    return 0


@compiled
def in_parallel(loop: Loop, context: Any, count: int, size: int, wanted: int) -> None:
    """Call ``loop.part(context, start, end)`` over ``count`` items, ``size`` at a time if threads share them.

    ``wanted`` is the job's length in units of 5 µs.
    """
    if wanted < 2 or count <= size:
        call(loop.part, context, 0, count)
        return
    parts = new_parts()
    parts.function, parts.context, parts.count, parts.size = loop.part, address_of(context), count, size
    parts.errors[0] = raised_errors()
    run_tasks(loop.task, parts, ceil_div(count, size), wanted)
    set_errors(parts.errors[0])


def functions(name: str, definitions: Sequence[tuple[int, Callable[..., Any]]]) -> Any:
    """A primitive that gives the address of a C function by its position in ``definitions``.

    Each is an arity and a ``build(builder, *words)``. Written straight in LLVM, a small function compiles
    ten times faster than through Numba.
    """

    def build(builder: ir.IRBuilder, position: ir.Value) -> ir.Value:
        addresses = []
        for i, (arity, body) in enumerate(definitions):
            function = ir.Function(builder.module, ir.FunctionType(WORD, [WORD] * arity), f"{name}_{i}")
            inner = ir.IRBuilder(function.append_basic_block())
            inner.ret(body(inner, *function.args))
            addresses.append(function.ptrtoint(WORD))
        table = cgutils.global_constant(builder.module, name, ir.Constant.literal_array(addresses))
        return builder.load(builder.gep(table, [WORD(0), position]))

    return primitive(build)


def _trampoline(position: int, builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
    name, module = "halfcat_ufunc_loops", builder.module
    loops = module.globals.get(name) or ir.GlobalVariable(module, ir.IntType(8), name)
    loop = builder.add(builder.ptrtoint(loops, WORD), WORD(position * sizeof(Loop)))

    def field(name: str) -> ir.Value:
        return load(builder, builder.add(loop, WORD(getattr(Loop, name).offset)), WORD)

    def go_to(name: str, *arguments: ir.Value) -> ir.Value:
        prototype = ir.FunctionType(WORD, [WORD] * len(arguments))
        return builder.call(builder.inttoptr(field(name), prototype.as_pointer()), arguments)

    with builder.if_then(builder.icmp_signed("!=", field("smallest"), WORD(0))):
        dimensions = builder.select(builder.trunc(field("takes_context"), ir.IntType(1)), args[2], args[1])
        with builder.if_then(builder.icmp_signed("<", load(builder, dimensions, WORD), field("smallest"))):
            builder.ret(go_to("original", *args))
    return go_to("entry", *args, loop)


_trampolines = functions("trampolines", [(ARGUMENTS, partial(_trampoline, i)) for i in range(MAX_LOOPS)])


@compiled
def trampoline(position: int) -> int:
    """A function that calls a Loop's ``entry`` with its own arguments and the Loop.

    NumPy lets a loop be replaced but not its ``data``, so each Loop is known by an address of its own.
    """
    return _trampolines(position)


@compiled
def enter_ufunc(a: int, b: int, c: int, d: int, e: int, unused: int, address: int) -> int:
    """``(args, dimensions, steps, data)``, after a ``context`` if the loop takes one."""
    loop, job = as_loop(address), new_call()
    job.loop, job.context = loop, a
    if loop.takes_context:
        job.args, job.dimensions, job.steps, job.data = b, c, d, e
    else:
        job.args, job.dimensions, job.steps, job.data = a, b, c, d
    call(loop.run, job)
    return 0


@compiled
def forward(job: Call, args: Any, dimensions: Any, steps: Any) -> int:
    """Call the original loop."""
    if job.loop.takes_context:
        return call(job.loop.original, job.context, args, dimensions, steps, job.data)
    return call(job.loop.original, args, dimensions, steps, job.data)


@compiled
def forward_whole(job: Call) -> int:
    return forward(job, job.args, job.dimensions, job.steps)


@compiled
def forward_part(job: Call, rows: Any, steps: Any, start: int, count: int) -> None:
    """Have the original loop of an elementwise function compute ``count`` elements from ``start``."""
    args, dimensions = new_operands(), new_operands()
    for i in range(job.loop.operands):
        args[i] = rows[i] + start * steps[i]
    dimensions[0] = count
    forward(job, words_at(address_of(args)), words_at(address_of(dimensions)), steps)


@compiled
def tally(loop: Loop, elements: int) -> None:
    if loop.counting:
        loop.elements += elements


@primitive
def _move_each(builder: ir.IRBuilder, *args: ir.Value) -> None:
    target, target_step, source, source_step, count, width = args
    for size in WIDTHS.values():
        with (
            builder.if_then(builder.icmp_unsigned("==", width, WORD(size))),
            cgutils.for_range(builder, count) as loop,
        ):
            value = load(
                builder, builder.add(source, builder.mul(loop.index, source_step)), ir.IntType(8 * size)
            )
            store(builder, builder.add(target, builder.mul(loop.index, target_step)), value)


def gather(builder: ir.IRBuilder, addresses: list[ir.Value], width: int) -> ir.Value:
    """A vector of the integers at these addresses. Most CPUs' own gather instruction is slower."""
    vector = ir.Constant(integers(width, len(addresses)), ir.Undefined)
    for lane, address in enumerate(addresses):
        vector = builder.insert_element(vector, load(builder, address, vector.type.element), WORD(lane))
    return vector


@primitive
def _gather_halves(builder: ir.IRBuilder, target: Any, source: Any, step: Any, count: Any) -> None:
    for span in whole_spans(builder, count, GATHERED):
        first = builder.add(source, builder.mul(span.start, step))
        span.store(target, gather(builder, [offset(builder, first, i, step) for i in range(GATHERED)], 2))


@compiled
def move(target: int, target_step: int, source: int, source_step: int, count: int, width: int) -> None:
    """Copy elements of ``width`` bytes between a strided row and a buffer."""
    if target_step == source_step:
        memcpy(target, source, count * width)
        return
    done = count & -GATHERED if target_step == width == 2 else 0
    _gather_halves(target, source, source_step, done)
    _move_each(target + 2 * done, target_step, source + done * source_step, source_step, count - done, width)


@compiled
def contiguous(buffer: int, row: int, step: int, count: int) -> int:
    """The address of a row of halves if it is contiguous, or else of its copy in ``buffer``."""
    if step == 2:
        return row
    move(buffer, 2, row, step, count, 2)
    return buffer

"""Compiled: the kernel that fills whole vectors of short records, by the plan that ``records`` makes."""

from ctypes import sizeof
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, pointer_to, primitive
from halfcat.jit.system import imin, udiv
from halfcat.kernels.cpu.copy.runs import as_block, short_runs
from halfcat.kernels.cpu.copy.streams import CHUNK_BYTES, drain, new_scratch
from halfcat.kernels.cpu.state import MAX_VECTOR_WINDOWS, VECTOR_BYTES, WINDOW_BYTES, RecordPlan, Window
from halfcat.kernels.simd.vectors import REGISTER_BYTES, concatenate, integers, load, store

#: LLVM has no portable shuffle whose pattern is chosen at run time, so this kernel is for AVX2 and later.
HAS_SHUFFLES = REGISTER_BYTES >= 32

_VECTOR = integers(1, VECTOR_BYTES)
as_plan = pointer_to(RecordPlan)


def _picked(builder: ir.IRBuilder, address: ir.Value, picks: ir.Value) -> ir.Value:
    """A vector of bytes from the window at ``address``, with zeros where a pick is UNPICKED."""
    prototype = ir.FunctionType(_VECTOR, [_VECTOR] * 2)
    shuffle = cgutils.get_or_insert_function(builder.module, prototype, "llvm.x86.avx2.pshuf.b")
    window = load(builder, address, integers(1, WINDOW_BYTES))
    return builder.call(shuffle, [concatenate(builder, [window, window]), picks])


@primitive
def fill_vectors(builder: ir.IRBuilder, *args: ir.Value) -> None:
    """Write one vector of each of ``groups``, from ``count`` windows. Each count has a loop of its own."""
    target, target_step, groups, windows, count, source = args

    def field(i: int, name: str, kind: ir.Type = WORD) -> ir.Value:
        at = i * sizeof(Window) + getattr(Window, name).offset
        return load(builder, builder.add(windows, WORD(at)), kind)

    done = builder.append_basic_block()
    switch = builder.switch(count, done)
    for size in range(1, MAX_VECTOR_WINDOWS + 1):
        case = builder.append_basic_block()
        switch.add_case(WORD(size), case)
        builder.position_at_end(case)
        starts = [builder.add(field(i, "start"), builder.mul(source, field(i, "scale"))) for i in range(size)]
        steps = [field(i, "step") for i in range(size)]
        picks = [field(i, "picks", _VECTOR) for i in range(size)]
        with cgutils.for_range(builder, groups) as loop:
            addresses = [
                builder.add(at, builder.mul(loop.index, step)) for at, step in zip(starts, steps, strict=True)
            ]
            vector = reduce(builder.or_, map(partial(_picked, builder), addresses, picks))
            store(builder, builder.add(target, builder.mul(loop.index, target_step)), vector)
        builder.branch(done)
    builder.position_at_end(done)


@compiled
def shuffle_records(address: int) -> int:
    """A row of records, contiguous in the target. A stream goes by way of scratch."""
    block, scratch = as_block(address), address_of(new_scratch())
    plan, count, nbytes, start = as_plan(block.plan), block.cols, block.width, block.target
    done, step = 0, plan.group * nbytes
    left, most = udiv(count - imin(plan.margin, count), plan.group), udiv(CHUNK_BYTES, step)
    while left:
        target, source = block.target + done * nbytes, block.source + done * block.source_col
        groups, to, first = imin(left, most), scratch + target - start if block.stream else target, 0
        for i in range(plan.vectors):
            fill_vectors(to + i * VECTOR_BYTES, step, groups, plan.windows[first], plan.counts[i], source)
            first += plan.counts[i]
        left, done = left - groups, done + groups * plan.group
        if block.stream:
            start = drain(scratch, start, target + groups * step, left > 0)
    target, source = block.target + done * nbytes, block.source + done * block.source_col
    for i in range(plan.run_count):
        run = plan.runs[i]
        start = run.start + source * run.scale
        short_runs(target, start, run.nbytes, 1, 0, 0, count - done, nbytes, run.step)
        target += run.nbytes
    return 0


def shuffle_unit() -> list[Any]:
    return [shuffle_records]

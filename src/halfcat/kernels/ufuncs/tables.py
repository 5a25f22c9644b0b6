"""Compiled: functions of one half as tables of 65,536 entries, which NumPy's own loop fills."""

from ctypes import c_uint16, c_uint32

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to, words_at
from halfcat.jit.system import compare_and_swap, fence, malloc
from halfcat.kernels.ufuncs.calls import (
    Call,
    as_call,
    forward_part,
    forward_whole,
    new_operands,
    raised_errors,
    set_errors,
)
from halfcat.kernels.ufuncs.elementwise import run_elementwise

ENTRIES = 1 << 16
#: Neighbouring values share one test of the flags. Trades the time to fill against needless doubts.
GROUP = 32

as_entries, new_group = pointer_to(c_uint32), on_stack(c_uint16, GROUP)


@compiled
def fill(job: Call, table: int) -> None:
    """A group's first value is tested alone, since that is where 0, 1 and infinity fall."""
    entries, values, results = as_entries(table), new_group(), new_group()
    rows, steps = words_at(address_of(new_operands())), words_at(address_of(new_operands()))
    rows[0], rows[1], steps[0], steps[1] = address_of(values), address_of(results), 2, 2
    start, before = 0, raised_errors()
    while start < ENTRIES:
        count = GROUP - 1 if start % GROUP else 1
        for i in range(count):
            values[i] = start + i
        set_errors(0)
        forward_part(job, rows, steps, 0, count)
        errors = raised_errors()
        for i in range(count):
            entries[start + i] = errors << 16 | results[i]
        start += count
    set_errors(before)


@compiled
def run_table(address: int) -> int:
    """The table is filled, by one thread, once NumPy has spent as long on the function as that takes."""
    job = as_call(address)
    loop = job.loop
    if loop.table == 0:
        loop.looked_up += job.dimensions[0]
        table = (
            malloc(4 * ENTRIES) if loop.looked_up >= ENTRIES and compare_and_swap(loop.filling, 0, 1) else 0
        )
        if table == 0:
            return forward_whole(job)
        fill(job, table)
        fence()
        loop.table = table
    return run_elementwise(address)

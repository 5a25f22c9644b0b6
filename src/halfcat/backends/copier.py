"""Compiled: one copy, from its arguments to its result: fills the table, checks it, allocates and copies.

A backend supplies its ``Natives``, and a device its ``Engine``. The builtins and torch's hooks both use it.
"""

from ctypes import Structure
from typing import Any, NamedTuple

from halfcat.backends.dtypes import DtypeTable
from halfcat.backends.natives import Natives
from halfcat.core import padding
from halfcat.core.build import as_layout, collector, common_size, kind_of, new_axes, new_view, overlaps
from halfcat.core.modes import ALIKE, APPEND, BLANK, CUT, DETACHED, DRY, EAGER, FRESH, LEFT, ROW_MAJOR, STACK
from halfcat.core.status import (
    FAILED,
    NO_MEMORY,
    OK,
    OVERLAP,
    TINY,
    UNSUPPORTED_CAST,
    UNSUPPORTED_DTYPE,
    UNSUPPORTED_OUT,
)
from halfcat.core.table import WIDTH_MASK, Table, words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, primitive
from halfcat.jit.system import (
    as_tuple,
    call,
    dict_item,
    extern,
    symbol,
    unbox,
)
from halfcat.kernels.cpu.choice import the_kernels
from halfcat.kernels.cpu.state import Job
from halfcat.runtime.pool import pooled_bytes
from halfcat.settings import Settings

#: Smaller copies keep the GIL: they end sooner than another thread could take it.
BRIEF_BYTES = 128 * 1024


class Request(Structure):
    """The arguments of one copy. Each but the first three is a Python object, or 0."""

    _fields_ = (
        *words("mode", "dim", "start"),  # `start` is read only with APPEND
        *words("whole"),  # a join's `out`, or the input of a cut
        *words("dtype"),  # of a join's result
        *words("fill"),  # of a padding, as a 0-d array of the result's dtype
        *words("extents"),  # a tuple of the sizes that a cut's `out` must have
        *words("result"),
    )


new_table, new_job, new_request = on_stack(Table), on_stack(Job), on_stack(Request)
the_settings = symbol("halfcat_settings", Settings)
run_tasks = extern("halfcat_run_tasks")
bytes_of = extern("PyBytes_FromStringAndSize")


@compiled
def execute(job: Job) -> int:
    copy_tile = the_kernels().copy_tile
    if job.bytes >= BRIEF_BYTES or job.threads > 1:
        return run_tasks(copy_tile, job, job.tiles, job.threads)
    for tile in range(job.tiles):
        call(copy_tile, job, tile)
    return 0


@compiled
def report(job: Job) -> int:
    """For ``explain``, as bytes: a bit for each kernel family, bytes, tiles, threads wanted, bytes pooled."""
    table, facts, kernels = job.table, new_axes(), the_kernels()
    families, at = 0, table.layouts
    while at < table.layouts_end:
        layout = as_layout(at)
        for i in range(kernels.count):
            if kernels.addresses[i] == layout.kernel or kernels.addresses[i] == layout.gather:
                families |= 1 << (kernels.keys[i] >> 8 & 0xFF)
        at += table.layout_bytes
    facts[0], facts[1], facts[2], facts[3] = families, job.bytes, job.tiles, job.threads
    facts[4] = pooled_bytes(job.bytes)
    return bytes_of(facts, 5 * 8)


class Engine(NamedTuple):
    """The compiled functions of the device that carries out a table."""

    #: ``(job)``: 0, or a status. It sets ``job.bytes``, and clears ``job.skip_jit`` unless the job is TINY.
    prepare: Any
    #: ``(job)``: nonzero if it raised. By now the whole has its address.
    execute: Any
    #: ``(job)``: a new object that describes the plan, for ``explain``.
    report: Any
    pooled_bytes: Any
    #: A ``describe`` for the fill, which is in CPU memory, if the backend's own would not accept it.
    describe_fill: Any = None


CPU_ENGINE = Engine(extern("halfcat_prepare"), execute, report, pooled_bytes)


def table_copier(natives: Natives, engine: Engine, *, padded: bool = False) -> tuple[Any, Any]:
    """``carry_out(table, pieces, request)``, which returns a status, and ``code_of(dtype)``.

    Without ``dtype`` or ``extents`` in the request, it needs the GIL only if the natives or the engine do.
    The caller sets ``table.pieces`` to null first, and frees it afterwards.
    """
    describe, create, finish = natives.describe, natives.create, natives.finish
    prepare, execute, report, pooled_bytes, _ = engine
    describe_fill = engine.describe_fill or describe
    the_dtypes = symbol(f"halfcat_{natives.name}_dtypes", DtypeTable)
    by_dtype, like_numpy = symbol(f"halfcat_{natives.name}_by_dtype"), int(natives.name == "numpy")
    collect = collector(
        describe, natives.peek, natives.prefetch_metadata, padding.largest_size if padded else common_size
    )
    arrange = padding.row_major if padded else natives.arrange
    add_fills = padding.add_fills if padded else primitive(lambda *_: None)

    @compiled
    def code_of(dtype: int) -> int:
        code = dict_item(by_dtype(), dtype)
        return unbox(code) if code else 0

    @compiled
    def adopt(table: Table, given: int, mode: int, start: int) -> int:
        """Make an existing array the whole."""
        view, whole = new_view(), table.whole.dims
        status = describe(given, view, (mode ^ CUT) & (CUT | DETACHED))
        if status != OK or view.rank != table.rank:
            return status if mode & CUT and status else UNSUPPORTED_OUT
        for d in range(view.rank):
            repeats = view.sizes[d] > 1 and view.strides[d] == 0
            fits, step = view.sizes[d] == whole[d].size, view.strides[d] * view.unit
            if mode & APPEND and d == table.axis:
                fits, view.address = 0 <= start <= view.sizes[d] - whole[d].size, view.address + start * step
            if not fits or (repeats and not mode & CUT):
                return UNSUPPORTED_OUT
            whole[d].stride = step * (whole[d].size != 1)
        table.address, table.whole.dtype_code = view.address, view.dtype_code
        return OVERLAP if not mode & FRESH and overlaps(table) else OK

    @compiled
    def has_extents(table: Table, pieces: Any, extents: Any) -> bool:
        """The table omits empty pieces, so if there are any, each piece is read again."""
        view, same = new_view(), pieces.size == extents.size
        for i in range(extents.size if same else 0):
            if table.count == extents.size:
                same &= table.pieces[i].extent == unbox(extents.items[i])
            elif describe(pieces.items[i], view, DETACHED) or view.rank != table.rank:
                return False
            else:
                same &= view.sizes[table.axis] == unbox(extents.items[i])
        return same

    @compiled
    def carry_out(table: Table, pieces: Any, request: Request) -> int:
        mode, given, view, dtypes = request.mode, request.whole, new_view(), the_dtypes()
        status = collect(table, pieces, request.dim, mode)
        if status != OK:
            return status
        if request.extents and not has_extents(table, pieces, as_tuple(request.extents)):
            return UNSUPPORTED_OUT
        wanted = fill = 0
        if padded and describe_fill(request.fill, view, 0) == OK:
            wanted, fill = view.dtype_code, view.address
        elif request.dtype:
            wanted = code_of(request.dtype)
        if wanted == 0 and (padded or request.dtype):
            return UNSUPPORTED_DTYPE
        dtype_code = wanted if wanted else table.dtype_code
        dtype_code = dtype_code if dtype_code else dtypes.promoted[table.kinds]
        if given:
            status = adopt(table, given, mode, request.start)
            if status != OK:
                return status
            if request.dtype or (padded and wanted != table.whole.dtype_code):
                return UNSUPPORTED_OUT
            dtype_code = table.whole.dtype_code
        refused = table.kinds & ~dtypes.accepted[kind_of(dtype_code)]
        if dtype_code == 0 or (dtype_code != table.dtype_code and (refused or mode & (CUT | ALIKE))):
            return UNSUPPORTED_CAST

        order, sizes, strides, job, count, rank = new_axes(), new_axes(), new_axes(), new_job(), 1, table.rank
        if not given:
            if mode & ROW_MAJOR:
                padding.row_major(table, 0, order)
            else:
                arrange(table, mode & STACK, order)
            table.whole.dtype_code = dtype_code
            for k in range(rank - 1, -1, -1):
                d = order[k]
                sizes[d], strides[d] = table.whole.dims[d].size, count
                table.whole.dims[d].stride = count * (dtype_code & WIDTH_MASK)
                count *= sizes[d]
        if add_fills(table, fill, mode & LEFT):
            return NO_MEMORY
        job.table, job.like_numpy = table, like_numpy
        job.skip_jit = 0 if mode & EAGER else the_settings().delegate
        missing = prepare(job)
        if missing:
            return TINY if job.skip_jit else missing
        if mode & DRY:
            request.result = report(job)
            return OK

        if given:
            written = address_of(pieces) if mode & CUT else given
            request.result = written
        else:
            request.result = create(dtype_code, rank, sizes, strides, pooled_bytes(job.bytes))
            if request.result == 0:
                return NO_MEMORY
            describe(request.result, view, 0)
            table.address, written = view.address, 0
        if mode & BLANK:
            return OK
        return FAILED if execute(job) or finish(0 if mode & FRESH else written, job.flags[0]) else OK

    return carry_out, code_of

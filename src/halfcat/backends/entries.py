"""Compiled: the two builtins through which every join and cut runs, written once for both backends.

They hold the GIL except while copying much, and return a result or a status. A backend supplies:

- ``blocked()``: a status on the thread's state;
- ``describe(object, view, mode)``: a status, having filled in the view;
- ``arrange(table, stack, order)``: the result's axes, outermost first;
- ``create(element, rank, sizes, strides, pooled_bytes)``: a new array or 0; strides in elements;
- ``finish(written, flags)``: nonzero if it raised. ``written`` is the caller's ``out``, or 0;
- ``prefetch_metadata(near, far)``: prefetches for two objects that ``describe`` will meet.

What happens to the finished table is up to an ``Engine``, which by default is the CPU's.
"""

from typing import Any, NamedTuple

from halfcat.backends.dtypes import DtypeTable
from halfcat.core import padding
from halfcat.core.build import as_layout, collector, common_size, kind_of, new_axes, new_view, overlaps
from halfcat.core.status import (
    ALIKE,
    BLANK,
    CUT,
    DETACHED,
    DRY,
    FAILED,
    FRESH,
    LEFT,
    NO_MEMORY,
    OK,
    OVERLAP,
    PAD,
    STACK,
    TINY,
    UNSUPPORTED,
    UNSUPPORTED_CAST,
    UNSUPPORTED_DTYPE,
    UNSUPPORTED_OUT,
)
from halfcat.core.table import MAX_RANK, WIDTH_MASK, Table
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, primitive, words_at
from halfcat.jit.system import (
    as_object,
    as_tuple,
    box,
    call,
    clear_error,
    decref,
    dict_item,
    extern,
    free,
    imax,
    imin,
    incref,
    int_type,
    new_tuple,
    none,
    symbol,
    to_tuple,
    unbox,
)
from halfcat.kernels.cpu.choice import the_kernels
from halfcat.kernels.cpu.state import Job
from halfcat.runtime.pool import pooled_bytes
from halfcat.runtime.state import POOL_SLOTS, POOLED_BYTES
from halfcat.settings import Settings

#: Smaller copies keep the GIL: they end sooner than another thread could take it.
BRIEF_BYTES = 128 * 1024
#: A cut's piece is pooled if this many like it, or all that there are, would be. Trades against mappings.
POOLED_PIECES = 8

new_table, new_job = on_stack(Table), on_stack(Job)
the_settings = symbol("halfcat_settings", Settings)
run_tasks = extern("halfcat_run_tasks")
error_is_set, bytes_of = extern("PyErr_Occurred"), extern("PyBytes_FromStringAndSize")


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


@compiled
def has_extents(table: Table, extents: Any) -> bool:
    same = table.count == extents.size
    for i in range(table.count if same else 0):
        same &= table.pieces[i].extent == unbox(extents.items[i])
    return same


class Engine(NamedTuple):
    """The compiled functions of the device that carries out a table."""

    #: ``(job)``: 0, or a status. It sets ``job.bytes``, and clears ``job.skip_jit`` unless the job is TINY.
    prepare: Any
    #: ``(job)``: nonzero if it raised. By now the whole has its address.
    execute: Any
    #: ``(job)``: a new object that describes the plan, for ``explain``.
    report: Any
    pooled_bytes: Any
    trim: Any
    #: A ``describe`` for the fill, which is in CPU memory, if the backend's own would not accept it.
    describe_fill: Any = None


CPU_ENGINE = Engine(extern("halfcat_prepare"), execute, report, pooled_bytes, extern("halfcat_trim"))


def entries(
    name: str, natives: tuple[Any, ...], prefetch_metadata: Any, padded: bool, engine: Engine = CPU_ENGINE
) -> list[Any]:
    """With ``padded``, only a ``copy`` that pads, whose ``dtype`` is the fill as a 0-d array."""
    blocked, describe, arrange, create, finish = natives
    prepare, execute, report, pooled_bytes, trim, describe_fill = engine
    describe_fill = describe_fill or describe
    the_dtypes = symbol(f"halfcat_{name}_elements", DtypeTable)
    by_dtype, like_numpy = symbol(f"halfcat_{name}_by_dtype"), int(name == "numpy")
    collect = collector(describe, prefetch_metadata, padding.largest_size if padded else common_size)

    @compiled
    def code_of_dtype(dtype: int) -> int:
        code = dict_item(by_dtype(), dtype)
        return unbox(code) if code else 0

    @compiled
    def code_of_fill(fill: int) -> int:
        view = new_view()
        return view.dtype_code if describe_fill(fill, view, 0) == OK else 0

    @compiled
    def add_fills(table: Table, fill: int, mode: int) -> int:
        view = new_view()
        describe_fill(fill, view, 0)
        return padding.add_fills(table, view.address, mode & LEFT)

    requested, complete = (code_of_fill, add_fills) if padded else (code_of_dtype, primitive(lambda *_: None))
    if padded:
        arrange = padding.row_major

    @compiled
    def adopt(table: Table, given: int, mode: int) -> int:
        """Make an existing array the whole."""
        view, whole = new_view(), table.whole.dims
        status = describe(given, view, (mode ^ CUT) & (CUT | DETACHED))
        if status != OK or view.rank != table.rank:
            return status if mode & CUT and status else UNSUPPORTED_OUT
        for d in range(view.rank):
            if view.sizes[d] != whole[d].size or (
                view.sizes[d] > 1 and view.strides[d] == 0 and not mode & CUT
            ):
                return UNSUPPORTED_OUT
            whole[d].stride = view.strides[d] * view.unit * (view.sizes[d] != 1)
        table.address, table.whole.dtype_code = view.address, view.dtype_code
        return OVERLAP if not mode & FRESH and overlaps(table) else OK

    @compiled
    def carry_out(table: Table, arrays: Any, dim: int, mode: int, dtype: int, given: int, result: Any) -> int:
        status = collect(table, arrays, dim, mode)
        if status != OK:
            return status
        dtype_code, rank, elements = table.dtype_code, table.rank, the_dtypes()
        if mode & CUT and dtype != none():
            if not has_extents(table, as_tuple(dtype)):
                return UNSUPPORTED_OUT
            dtype = none()
        if dtype != none():
            dtype_code = requested(dtype)
            if dtype_code == 0:
                return UNSUPPORTED_DTYPE
        elif dtype_code == 0:
            dtype_code = elements.promoted[table.kinds]
        if given != none():
            status = adopt(table, given, mode)
            if status != OK:
                return status
            if dtype != none() and (mode < PAD or dtype_code != table.whole.dtype_code):
                return UNSUPPORTED_OUT
            dtype_code = table.whole.dtype_code
        refused = table.kinds & ~elements.accepted[kind_of(dtype_code)]
        if dtype_code == 0 or (dtype_code != table.dtype_code and (refused or mode & (CUT | ALIKE))):
            return UNSUPPORTED_CAST

        order, sizes, strides, job, count = new_axes(), new_axes(), new_axes(), new_job(), 1
        if given == none():
            arrange(table, mode & STACK, order)
            table.whole.dtype_code = dtype_code
            for k in range(rank - 1, -1, -1):
                d = order[k]
                sizes[d], strides[d] = table.whole.dims[d].size, count
                table.whole.dims[d].stride = count * (dtype_code & WIDTH_MASK)
                count *= sizes[d]
        if complete(table, dtype, mode):
            return NO_MEMORY
        job.table, job.skip_jit, job.like_numpy = table, the_settings().delegate, like_numpy
        missing = prepare(job)
        if missing:
            return TINY if job.skip_jit else missing
        if mode & DRY:
            result[0] = report(job)
            return OK

        if given == none():
            result[0] = create(dtype_code, rank, sizes, strides, pooled_bytes(job.bytes))
            if result[0] == 0:
                return NO_MEMORY
            view = new_view()
            describe(result[0], view, 0)
            table.address = view.address
        else:
            incref(given)
            result[0] = given
        if mode & BLANK:
            return OK
        if execute(job):
            return FAILED
        written = 0 if mode & FRESH or given == none() else address_of(arrays) if mode & CUT else given
        return FAILED if finish(written, job.flags[0]) else OK

    @compiled
    def copy(module: int, arguments: int, count: int) -> int:
        """``copy(pieces, dim, mode, dtype, whole)``: the whole, which a join allocates if it is None.

        In a cut, ``dtype`` is None, or a tuple of the extents that the pieces must have.
        """
        args, table, result = words_at(arguments), new_table(), new_axes()
        mode = unbox(args[2])
        status = OK if mode & FRESH else blocked()
        if status == OK and as_object(args[1]).type != int_type():
            status = UNSUPPORTED
        table.pieces = result[0] = 0
        if status == OK:
            dim = unbox(args[1])
            # The tuple keeps the pieces alive, whatever other threads do to the caller's list.
            pieces = 0 if dim == -1 and error_is_set() else to_tuple(args[0])
            if pieces == 0:
                clear_error()
                return box(UNSUPPORTED)
            status = carry_out(table, as_tuple(pieces), dim, mode, args[3], args[4], result)
            free(table.pieces)
            decref(pieces)
        if status == OK:
            return result[0]
        decref(result[0])
        if status == NO_MEMORY:
            clear_error()
            trim(0)
        return 0 if status == FAILED else box(status)

    @compiled
    def allocate_outputs(module: int, arguments: int, count: int) -> int:
        """``allocate_outputs(whole, axis, mode, extents)``: a tuple of new row-major pieces."""
        args, view, sizes, strides = words_at(arguments), new_view(), new_axes(), new_axes()
        axis, mode, extents = unbox(args[1]), unbox(args[2]), as_tuple(args[3])
        status = blocked()
        if status == OK:
            status = describe(args[0], view, mode & DETACHED)
        if status != OK or view.rank > MAX_RANK:
            return 0 if status == FAILED else box(imax(status, UNSUPPORTED))
        drop = mode & STACK
        rank = view.rank - drop
        for d in range(rank):
            sizes[d] = view.sizes[d + (drop & (d >= axis))]
        pieces = new_tuple(extents.size)
        together = imin(extents.size, POOLED_PIECES) if extents.size <= POOL_SLOTS else 1
        for i in range(extents.size if pieces else 0):
            if not drop:
                sizes[axis] = unbox(extents.items[i])
            step, nbytes = 1, view.dtype_code & WIDTH_MASK
            for d in range(rank - 1, -1, -1):
                strides[d] = step
                step, nbytes = step * imax(sizes[d], 1), nbytes * sizes[d]
            # malloc gives back to the system the pages of many pieces that are freed together.
            pooled = pooled_bytes(imax(nbytes, imin(nbytes * together, POOLED_BYTES)))
            piece = create(view.dtype_code, rank, sizes, strides, nbytes if pooled else 0)
            if piece == 0:
                clear_error()
                decref(pieces)
                trim(0)
                return box(NO_MEMORY)
            as_tuple(pieces).items[i] = piece
        return pieces

    return [copy] if padded else [copy, allocate_outputs]

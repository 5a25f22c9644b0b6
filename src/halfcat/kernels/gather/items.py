"""Compiled: finds a source's items, and copies them with the copy engine's kernels."""

from ctypes import Structure, c_int64
from typing import Any

from llvmlite import ir

from halfcat.core.build import kind_of
from halfcat.core.status import UNSUPPORTED_CAST
from halfcat.core.table import INT32, INT64, KIND_WIDTHS, WIDTH_MASK, Piece, PieceLayout, Table, words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack
from halfcat.jit.system import call, extern, imin, memcpy
from halfcat.kernels.cpu.choice import kernel_at, the_kernels
from halfcat.kernels.cpu.copy import casts
from halfcat.kernels.cpu.copy.lines import along_rows
from halfcat.kernels.cpu.state import CONVERT, FIRST, SECOND, THIRD, CopyBlock, Job
from halfcat.kernels.gather.state import ROWS, ColumnPlan, Source
from halfcat.kernels.math.gather_scatter import fetch
from halfcat.kernels.simd.vectors import integers, load, store_all

#: The most rows in a task, whose places are kept on the stack.
TASK_ROWS = 1024
#: A long run is copied in steps of this many elements, between which more of the rows ahead is fetched.
STEP_ELEMENTS = 512
#: A strided item of up to this many elements is copied one element at a time, and a larger one by a job.
SMALL_ELEMENTS = 128


class ItemCopy(Structure):
    """What a thread needs to copy items one by one."""

    _fields_ = (
        # A join of one piece, which is a strided item. Its two addresses are set for each item.
        *(("job", Job), ("table", Table), ("piece", Piece), ("layout", PieceLayout)),
        # The runs of bytes that will be read. Fetching has got `fetched` bytes into run `next`.
        *words("count", "next", "fetched"),
        *((name, c_int64 * TASK_ROWS) for name in ("starts", "sizes")),
    )


new_item_copy, new_block = on_stack(ItemCopy), on_stack(CopyBlock)
prepare = extern("halfcat_prepare")


@compiled
def shard_of(source: Source, item: int) -> Any:
    number = source.lookup[item >> source.shift]
    while item >= source.shards[number].stop:
        number += 1
    return source.shards[number]


@compiled
def locate(source: Source, item: int) -> int:
    """The address of an item that is in range."""
    if address_of(source.shards) == 0:
        return source.origin + item * source.step
    shard = shard_of(source, item)
    return shard.origin + item * shard.step


@compiled
def source_bytes(column: ColumnPlan) -> int:
    return column.source.elements * (column.source.dtype_code & WIDTH_MASK)


@compiled
def target_bytes(column: ColumnPlan) -> int:
    return column.source.elements * (column.dtype_code & WIDTH_MASK)


@compiled
def has_small_items(column: ColumnPlan) -> bool:
    source, width = column.source, column.source.dtype_code & WIDTH_MASK
    is_word = width <= 8 and width & width - 1 == 0
    return column.role == ROWS and source.strided != 0 and source.elements <= SMALL_ELEMENTS and is_word


@compiled
def plan_item(column: ColumnPlan, copy: ItemCopy) -> int:
    """Returns 0, or the key of a kernel that is not loaded."""
    source, job, table, piece, layout = column.source, copy.job, copy.table, copy.piece, copy.layout
    step = column.dtype_code & WIDTH_MASK
    for d in range(source.rank - 1, -1, -1):
        size = source.sizes[d]
        layout.dims[d].size, layout.dims[d].stride = size, source.strides[d] * (size != 1)
        table.whole.dims[d].size, table.whole.dims[d].stride = size, step
        step *= size
    layout.dtype_code, layout.offset, table.whole.dtype_code = source.dtype_code, 0, column.dtype_code
    piece.start, piece.extent, piece.layout = 0, source.sizes[0], layout
    table.rank, table.axis, table.cut, table.fill, table.count, table.pieces = source.rank, 0, 0, 0, 1, piece
    table.layouts, table.layouts_end, table.layout_bytes = address_of(layout), address_of(layout) + 1, 1
    job.table, job.skip_jit, job.like_numpy = table, 0, column.like_numpy
    return prepare(job)


@compiled
def find_kernels(column: ColumnPlan, narrow_casts: Any) -> int:
    """Returns 0, or the status that asks for a kernel."""
    source = column.source
    if source.strided and not has_small_items(column):
        return UNSUPPORTED_CAST if column.slot else plan_item(column, new_item_copy())
    if column.slot:
        column.convert = narrow_casts[column.slot]
        return 0 if column.convert else ~column.slot
    if column.convert or source.dtype_code == column.dtype_code:
        return 0
    kinds = kind_of(source.dtype_code) * FIRST + kind_of(column.dtype_code) * SECOND
    kernel = kernel_at(CONVERT + kinds + column.like_numpy * THIRD)
    if kernel < 0:
        return -kernel
    column.convert = kernel
    return 0


@compiled
def fetch_ahead(copy: ItemCopy, nbytes: int) -> None:
    """Start loading so many more bytes of the runs. The CPU cannot guess a jump, and stops at each page."""
    run, done = copy.next, copy.fetched
    while nbytes > 0 and run < copy.count:
        part = imin(nbytes, copy.sizes[run] - done)
        fetch(copy.starts[run] + done, part)
        nbytes, done = nbytes - part, done + part
        if done == copy.sizes[run]:
            run, done = run + 1, 0
    copy.next, copy.fetched = run, done


@compiled
def convert(column: ColumnPlan, target: int, start: int, elements: int) -> int:
    """Returns the cast's flags."""
    block = new_block()
    block.target, block.source, block.rows, block.cols = target, start, 1, elements
    block.target_row = block.source_row = block.stream = 0
    return call(column.convert, block)


@compiled
def copy_run(column: ColumnPlan, copy: ItemCopy, target: int, start: int, count: int) -> int:
    """Copy or cast ``count`` row-major items that follow one another. Returns the cast's flags."""
    width, target_width = column.source.dtype_code & WIDTH_MASK, column.dtype_code & WIDTH_MASK
    left, flags = count * column.source.elements, 0
    while left:
        part = left if left < 2 * STEP_ELEMENTS else STEP_ELEMENTS
        fetch_ahead(copy, part * width)
        if column.convert:
            flags |= convert(column, target, start, part)
        else:
            memcpy(target, start, part * width)
        left, target, start = left - part, target + part * target_width, start + part * width
    return flags


@compiled
def copy_item(column: ColumnPlan, copy: ItemCopy, target: int, start: int) -> int:
    """``copy`` has been planned if the source is strided."""
    if not column.source.strided:
        return copy_run(column, copy, target, start, 1)
    copy.table.address, copy.piece.address = target, start
    for tile in range(copy.job.tiles):
        call(the_kernels().copy_tile, copy.job, tile)
    return copy.job.flags[0]


@compiled
def copy_items(column: ColumnPlan, copy: ItemCopy, target: int, first: int, count: int) -> int:
    """Items that follow one another in the source, perhaps from one shard into the next."""
    source, end, flags = column.source, first + count, 0
    while first < end:
        origin, step, run = source.origin, source.step, end - first
        if address_of(source.shards):
            shard = shard_of(source, first)
            origin, step, run = shard.origin, shard.step, imin(run, shard.stop - first)
        if source.strided or step != source_bytes(column):
            flags |= copy_item(column, copy, target, origin + first * step)
            run = 1
        else:
            flags |= copy_run(column, copy, target, origin + first * step, run)
        first, target = first + run, target + run * target_bytes(column)
    return flags


def widen_unit(width: int, signed: bool, target_kind: int, like_numpy: int) -> list[Any]:
    """A kernel like ``convert_unit``'s, from integers that int32 or int64 holds exactly."""
    between = INT32 if width < KIND_WIDTHS[INT32] else INT64

    def step(lanes: int) -> Any:
        def build(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, stream: ir.Value) -> ir.Value:
            raw, extend = (
                load(builder, source, integers(width, lanes)),
                builder.sext if signed else builder.zext,
            )
            wide = extend(raw, integers(KIND_WIDTHS[between], lanes))
            result, flags = casts.cast(builder, wide, between, target_kind, like_numpy)
            store_all(builder, [(target, result)], stream)
            return flags

        return build

    return along_rows(step, KIND_WIDTHS[target_kind], width)

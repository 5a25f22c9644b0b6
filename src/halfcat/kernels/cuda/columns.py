"""Compiled: encodes a table of narrow pieces by the columns of its whole, so a tile spans many pieces."""

from halfcat.core.table import OPAQUE, WIDTH_MASK, Table
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import pointer_to
from halfcat.jit.system import ceil_div, imin, udiv
from halfcat.kernels.cuda.boxes import cast_from, dividing
from halfcat.kernels.cuda.encoding import (
    COLUMN_BYTES,
    INTERLEAVE,
    INTERLEAVE_BYTES,
    INTERLEAVED_COLUMNS,
    INTERLEAVED_ELEMENTS,
    OUTER_BYTES,
    VECTOR_BYTES,
    Column,
    Interleave,
    Launch,
)

#: Memory moves in sectors of this size. A box with shorter rows would use only part of each.
SECTOR_BYTES = 32
#: With fewer rows, most of a tile would be empty, and the columns' entries would outweigh their data.
INTERLEAVED_ROWS = 32

as_interleave, as_column = pointer_to(Interleave), pointer_to(Column)


@compiled
def is_interleaved(table: Table) -> bool:
    """Whether the pieces lie side by side on a contiguous innermost axis, under a sector wide on average."""
    whole, axis, width = table.whole.dims, table.axis, table.whole.dtype_code & WIDTH_MASK
    if axis == 0 or axis != table.rank - 1 or table.fill or width == VECTOR_BYTES:
        return False
    narrow = whole[axis].size * width < table.count * SECTOR_BYTES
    return narrow and whole[axis].stride == width and whole[axis - 1].size >= INTERLEAVED_ROWS


@compiled
def columns_room(table: Table) -> int:
    """The bytes that ``encode_columns`` writes."""
    outer = table.axis
    return INTERLEAVE_BYTES + outer * OUTER_BYTES + table.whole.dims[outer].size * (COLUMN_BYTES + 8 * outer)


@compiled
def encode_columns(table: Table, launch: Launch, start: int) -> int:
    """Write the whole and its columns from the address ``start``, and return the address after them."""
    whole, outer, width = table.whole.dims, table.axis, table.whole.dtype_code & WIDTH_MASK
    interleave, count, rows, columns = as_interleave(start), whole[outer].size, whole[outer - 1].size, 2
    while columns < imin(count, INTERLEAVED_COLUMNS):
        columns *= 2
    launch.kernel, launch.count, launch.rank, launch.columns = INTERLEAVE, count, outer, columns
    launch.cut, launch.programs = table.cut != 0, ceil_div(count, columns)

    # All that a vector's bytes have to divide, on each side.
    in_whole, in_pieces = table.address | count * width, rows * width
    interleave.address = table.address
    for k in range(outer):
        axis = whole[outer - 1 - k]
        interleave.axes[k].size, interleave.axes[k].step = axis.size, axis.stride
        launch.programs *= axis.size if k else ceil_div(rows, udiv(INTERLEAVED_ELEMENTS, columns))
        in_whole |= axis.stride
    at, contiguous = start + INTERLEAVE_BYTES + outer * OUTER_BYTES, True
    for i in range(table.count):
        piece = table.pieces[i]
        dims, kind = piece.layout.dims, cast_from(table, piece.layout)
        contiguous &= kind == OPAQUE and dims[outer - 1].stride == width
        for j in range(piece.extent):
            column = as_column(at)
            column.address, column.kind = piece.address + j * dims[outer].stride, kind
            in_pieces |= column.address
            for k in range(outer):
                column.steps[k] = dims[outer - 1 - k].stride
                in_pieces |= column.steps[k] if k else 0
            at += COLUMN_BYTES + 8 * outer

    # Each side has its widest access or none, which keeps the variants of the kernel few.
    vector = udiv(VECTOR_BYTES, width)
    launch.piece_vector = vector if contiguous and dividing(in_pieces, vector, width) == vector else 1
    vector = imin(vector, columns)
    launch.whole_vector = vector if dividing(in_whole, vector, width) == vector else 1
    return at

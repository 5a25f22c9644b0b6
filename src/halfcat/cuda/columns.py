"""Compiled: encodes a table of narrow pieces by the columns of its whole, so a tile spans many pieces."""

from halfcat.cuda.boxes import cast_from, dividing
from halfcat.cuda.layout import (
    COLUMN_BYTES,
    OUTER_BYTES,
    VECTOR_BYTES,
    WEAVE,
    WEAVE_BYTES,
    WOVEN_COLUMNS,
    WOVEN_ELEMENTS,
    Column,
    Launch,
    Weave,
)
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import pointer_to
from halfcat.jit.system import ceiling, least, quotient
from halfcat.plan.table import OPAQUE, WIDTH_MASK, Table

#: Memory moves in sectors of this size. A box with shorter rows would use only part of each.
SECTOR_BYTES = 32
#: With fewer rows, most of a woven tile would be empty, and the columns' entries would outweigh their data.
WOVEN_ROWS = 32

as_weave, as_column = pointer_to(Weave), pointer_to(Column)


@compiled
def is_woven(table: Table) -> bool:
    """Whether the pieces lie side by side on a contiguous innermost axis, under a sector wide on average."""
    whole, axis, width = table.whole.dims, table.axis, table.whole.element & WIDTH_MASK
    if axis == 0 or axis != table.rank - 1 or table.fill or width == VECTOR_BYTES:
        return False
    narrow = whole[axis].size * width < table.count * SECTOR_BYTES
    return narrow and whole[axis].stride == width and whole[axis - 1].size >= WOVEN_ROWS


@compiled
def columns_room(table: Table) -> int:
    """The bytes that ``encode_columns`` writes."""
    outer = table.axis
    return WEAVE_BYTES + outer * OUTER_BYTES + table.whole.dims[outer].size * (COLUMN_BYTES + 8 * outer)


@compiled
def encode_columns(table: Table, launch: Launch, start: int) -> int:
    """Write the whole and its columns from the address ``start``, and return the address after them."""
    whole, outer, width = table.whole.dims, table.axis, table.whole.element & WIDTH_MASK
    weave, count, rows, columns = as_weave(start), whole[outer].size, whole[outer - 1].size, 2
    while columns < least(count, WOVEN_COLUMNS):
        columns *= 2
    launch.kernel, launch.count, launch.rank, launch.columns = WEAVE, count, outer, columns
    launch.cut, launch.programs = table.cut != 0, ceiling(count, columns)

    # All that a vector's bytes have to divide, on each side.
    in_whole, in_pieces = table.address | count * width, rows * width
    weave.address = table.address
    for k in range(outer):
        axis = whole[outer - 1 - k]
        weave.axes[k].size, weave.axes[k].step = axis.size, axis.stride
        launch.programs *= axis.size if k else ceiling(rows, quotient(WOVEN_ELEMENTS, columns))
        in_whole |= axis.stride
    at, contiguous = start + WEAVE_BYTES + outer * OUTER_BYTES, True
    for i in range(table.count):
        piece = table.pieces[i]
        dims, kind = piece.form.dims, cast_from(table, piece.form)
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
    vector = quotient(VECTOR_BYTES, width)
    launch.piece_vector = vector if contiguous and dividing(in_pieces, vector, width) == vector else 1
    vector = least(vector, columns)
    launch.whole_vector = vector if dividing(in_whole, vector, width) == vector else 1
    return at

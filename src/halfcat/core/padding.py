"""Compiled: turns the table of a stack of uneven pieces into a padded one. A fill is a copy with stride 0."""

from typing import Any

from halfcat.core.build import as_layout
from halfcat.core.table import PIECE_BYTES, Piece, PieceLayout, Table
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, pointer_to
from halfcat.jit.system import ceil_div, free, imax, malloc

as_piece = pointer_to(Piece)


@compiled
def largest_size(table: Table, last: PieceLayout, axis: int, mode: int) -> int:
    """The whole's size on an axis of the pieces."""
    size, at, multiple = 0, table.layouts, table.multiple if axis == 1 else 1
    while at < table.layouts_end:
        size = imax(size, as_layout(at).dims[axis].size)
        at += table.layout_bytes
    return ceil_div(size, multiple) * multiple


@compiled
def row_major(table: Table, stack: int, order: Any) -> None:
    for d in range(table.rank):
        order[d] = d


@compiled
def add_fills(table: Table, fill: int, left: int) -> int:
    """Replace each piece by the boxes that tile its slice of the whole. Nonzero if out of memory.

    The table's axis is 0 and the whole's strides are set. Box ``k`` fills what the piece lacks on axis
    ``k``, within the piece's sizes on the axes before it; the last box is the piece itself.
    """
    rank, whole = table.rank, table.whole.dims
    boxes = as_piece(malloc(table.count * rank * (PIECE_BYTES + table.layout_bytes)))
    if address_of(boxes) == 0:
        return 1
    layouts = at = address_of(boxes[table.count * rank])
    count = 0
    for i in range(table.count):
        piece = table.pieces[i]
        dims = piece.layout.dims
        for k in range(1, rank + 1):
            layout, empty = as_layout(at), False
            layout.dtype_code, layout.offset = (
                piece.layout.dtype_code if k == rank else table.whole.dtype_code,
                0,
            )
            layout.dims[0].size, layout.dims[0].stride = 1, 0
            for d in range(1, rank):
                lack = whole[d].size - dims[d].size
                size = dims[d].size if d < k else lack if d == k else whole[d].size
                start = (lack if d < k else 0) if left else (dims[d].size if d == k else 0)
                layout.dims[d].size, layout.dims[d].stride = size, dims[d].stride if k == rank else 0
                layout.offset += start * whole[d].stride
                empty |= size == 0
            if not empty:
                box = boxes[count]
                box.address, box.start = piece.address if k == rank else fill, i
                box.extent, box.layout = 1, layout
                count, at = count + 1, at + table.layout_bytes
    free(table.pieces)
    table.pieces, table.count, table.layouts, table.layouts_end = boxes, count, layouts, at
    table.fill = fill
    return 0

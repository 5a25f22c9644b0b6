"""Compiled: turns the table of a stack of uneven pieces into a padded one. A fill is a copy with stride 0."""

from typing import Any

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, pointer_to
from halfcat.jit.system import ceiling, free, malloc, most, quotient
from halfcat.plan.build import as_form
from halfcat.plan.table import PIECE_BYTES, Form, Piece, Table
from halfcat.plan.verdicts import PAD

as_piece = pointer_to(Piece)


@compiled
def largest_size(table: Table, last: Form, axis: int, mode: int) -> int:
    """The whole's size on an axis of the pieces."""
    size, at, multiple = 0, table.forms, quotient(mode, PAD) if axis == 1 else 1
    while at < table.forms_end:
        size = most(size, as_form(at).dims[axis].size)
        at += table.form_bytes
    return ceiling(size, multiple) * multiple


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
    boxes = as_piece(malloc(table.count * rank * (PIECE_BYTES + table.form_bytes)))
    if address_of(boxes) == 0:
        return 1
    forms = at = address_of(boxes[table.count * rank])
    count = 0
    for i in range(table.count):
        piece = table.pieces[i]
        dims = piece.form.dims
        for k in range(1, rank + 1):
            form, empty = as_form(at), False
            form.element, form.offset = piece.form.element if k == rank else table.whole.element, 0
            form.dims[0].size, form.dims[0].stride = 1, 0
            for d in range(1, rank):
                lack = whole[d].size - dims[d].size
                size = dims[d].size if d < k else lack if d == k else whole[d].size
                start = (lack if d < k else 0) if left else (dims[d].size if d == k else 0)
                form.dims[d].size, form.dims[d].stride = size, dims[d].stride if k == rank else 0
                form.offset += start * whole[d].stride
                empty |= size == 0
            if not empty:
                box = boxes[count]
                box.address, box.start = piece.address if k == rank else fill, i
                box.extent, box.form = 1, form
                count, at = count + 1, at + table.form_bytes
    free(table.pieces)
    table.pieces, table.count, table.forms, table.forms_end = boxes, count, forms, at
    table.fill = fill
    return 0

"""Compiled: fills a copy table from the arrays that a backend describes, and simplifies its axes."""

from ctypes import c_int64
from typing import Any

from halfcat.core import shapes
from halfcat.core.modes import CUT, FLAT, PAD, STACK
from halfcat.core.shapes import NO_AXIS
from halfcat.core.status import EMPTY, NO_MEMORY, OK, SHAPE_MISMATCH, UNSUPPORTED
from halfcat.core.table import (
    AXES,
    DIM_BYTES,
    KIND_MASK,
    KIND_SHIFT,
    LAYOUT_HEADER_BYTES,
    MAX_RANK,
    PIECE_BYTES,
    WIDTH_MASK,
    PieceLayout,
    Table,
    View,
)
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to
from halfcat.jit.system import imax, imin, malloc, udiv

as_layout, as_table = pointer_to(PieceLayout), pointer_to(Table)
new_axes, new_view = on_stack(c_int64, AXES), on_stack(View)
wrap_axis, is_skipped = compiled(shapes.wrap_axis), compiled(shapes.is_skipped)
first_difference, first_excess = compiled(shapes.first_difference), compiled(shapes.first_excess)
broadcasts = compiled(shapes.broadcasts)

# No array is this large, but broadcast inputs can claim to be; sums below it cannot overflow.
MAX_BYTES = 1 << 60
#: How many inputs ahead their descriptions are fetched into cache.
LOOKAHEAD = 8


@compiled
def kind_of(dtype_code: int) -> int:
    return dtype_code >> KIND_SHIFT & KIND_MASK


@compiled
def common_size(table: Table, layout: PieceLayout, axis: int, mode: int) -> int:
    """The whole's size on an axis that is not the table's."""
    return layout.dims[axis].size


@compiled
def flatten(view: View, room: Any) -> bool:
    """Make a row-major view a vector, whose size and stride are kept in ``room``."""
    step = reach = udiv(view.dtype_code & WIDTH_MASK, view.unit)
    for d in range(view.rank - 1, -1, -1):
        if view.sizes[d] != 1 and view.strides[d] != reach:
            return False
        reach *= view.sizes[d]
    room[0], room[1] = udiv(reach, step), step
    view.rank, view.sizes, view.strides = 1, address_of(room), address_of(room) + 8
    return True


def collector(describe: Any, prefetch_metadata: Any, size_of: Any = common_size) -> Any:
    """Build ``collect`` around a backend's ``describe(object, view, mode)``, which returns a status.

    Where ``mode`` has CUT, the object is going to be written.
    """

    @compiled
    def collect(table: Table, arrays: Any, dim: int, mode: int) -> int:
        """Fill in all of the table but the whole's address, element type and strides.

        The caller sets ``table.pieces`` to null first, and frees the pieces afterwards.
        """
        view, needed, steps, vector, stack = new_view(), new_axes(), new_axes(), new_axes(), mode & STACK
        rank = axis = free_axis = count = total = kinds = dtype_code = layout_bytes = 0
        order = -1
        layout, pieces, whole = as_layout(0), table.pieces, table.whole.dims
        for i in range(arrays.size):
            if i + 2 * LOOKAHEAD < arrays.size:
                prefetch_metadata(arrays.items[i + LOOKAHEAD], arrays.items[i + 2 * LOOKAHEAD])
            status = describe(arrays.items[i], view, mode)
            if status != OK or (mode & FLAT and not flatten(view, vector)):
                return status if status else UNSUPPORTED
            sizes, strides = view.sizes, view.strides
            dtype_code = view.dtype_code if i == 0 or view.dtype_code == dtype_code else 0
            kinds |= 1 << kind_of(view.dtype_code)
            order &= view.order
            if stack == 0 and is_skipped(sizes, view.rank):
                continue
            shared = address_of(layout) != 0
            if not shared:
                rank = view.rank
                axis = wrap_axis(dim, rank + stack)
                if axis == NO_AXIS or rank > MAX_RANK:
                    return SHAPE_MISMATCH if axis == NO_AXIS else UNSUPPORTED
                for d in range(rank):
                    needed[d] = sizes[d]
                free_axis = NO_AXIS if stack else axis
                layout_bytes = LAYOUT_HEADER_BYTES + (rank + stack + 1) * DIM_BYTES
                table.pieces = malloc(arrays.size * (PIECE_BYTES + layout_bytes))
                pieces = table.pieces
                if address_of(pieces) == 0:
                    return NO_MEMORY
                table.layouts = address_of(pieces[arrays.size])
                layout = as_layout(table.layouts - layout_bytes)
            if view.rank != rank:
                return SHAPE_MISMATCH
            extent = 1 if stack else sizes[axis]
            if shared:  # with the input before, whose sizes and strides are `needed` and `steps`
                known = layout.dims[axis].size
                changes = (layout.dtype_code ^ view.dtype_code) | (known < 2 and known != extent)
                for d in range(rank):
                    changes |= (sizes[d] ^ needed[d]) * (d != free_axis) | (strides[d] ^ steps[d]) * (
                        sizes[d] != 1
                    )
                shared = changes == 0
            if not shared:
                if not mode & PAD and first_difference(sizes, needed, rank, free_axis) != NO_AXIS:
                    return SHAPE_MISMATCH
                layout = as_layout(address_of(layout) + layout_bytes)
                layout.dtype_code, layout.offset = view.dtype_code, 0
                layout.dims[axis].size, layout.dims[axis].stride = 1, 0
                for d in range(rank):
                    slot = layout.dims[d + (stack & (d >= axis))]
                    slot.size, slot.stride = sizes[d], strides[d] * view.unit * (sizes[d] != 1)
                    needed[d], steps[d] = sizes[d], strides[d]
            if extent:
                piece = pieces[count]
                piece.address, piece.start, piece.extent, piece.layout = view.address, total, extent, layout
                count += 1
                total += imin(extent, MAX_BYTES)
                if total >= MAX_BYTES:
                    return UNSUPPORTED
        if count == 0:
            return EMPTY
        table.rank, table.axis, table.count, table.cut = rank + stack, axis, count, mode & CUT
        table.kinds, table.dtype_code, table.order, table.fill = kinds, dtype_code, order, 0
        table.layout_bytes, table.layouts_end = layout_bytes, address_of(layout) + layout_bytes
        elements = 1.0
        for d in range(rank + stack):
            whole[d].size = total if d == axis else size_of(table, layout, d, mode)
            elements *= whole[d].size
        return EMPTY if elements == 0 else UNSUPPORTED if elements * WIDTH_MASK > MAX_BYTES else OK

    return collect


@compiled
def overlaps(table: Table) -> bool:
    """Whether the range of addresses of any piece meets that of the whole."""
    whole_low = whole_high = 0
    for i in range(-1, table.count):
        layout, low, extent = table.whole, table.address, table.whole.dims[table.axis].size
        if i >= 0:
            piece = table.pieces[i]
            layout, low, extent = piece.layout, piece.address, piece.extent
        high = low + (layout.dtype_code & WIDTH_MASK)
        for d in range(table.rank):
            reach = ((extent if d == table.axis else layout.dims[d].size) - 1) * layout.dims[d].stride
            low, high = low + imin(reach, 0), high + imax(reach, 0)
        if i < 0:
            whole_low, whole_high = low, high
        elif low < whole_high and whole_low < high:
            return True
    return False


@compiled
def simplify(table: Table) -> None:
    """Put the axes in the whole's memory order, drop those of size 1, and merge those that are one run.

    Afterwards ``dims[rank]`` of every layout is an axis of size 1.
    """
    whole, axis = table.whole.dims, table.axis
    order, opens, sizes, strides = new_axes(), new_axes(), new_axes(), new_axes()
    kept = 0
    for d in range(table.rank):
        if whole[d].size > 1 or d == axis:
            k, stride = kept, abs(whole[d].stride) if whole[d].size > 1 else MAX_BYTES
            floor = 0 if whole[d].size > 1 else -1  # an axis that is broadcast keeps its place
            while k and whole[order[k - 1]].size > 1 and floor < abs(whole[order[k - 1]].stride) < stride:
                order[k] = order[k - 1]
                k -= 1
            order[k] = d
            kept += 1

    # From the inside out, each axis extends the run below it or opens a new one. The table's axis
    # always ends its run, since the pieces' sizes differ on it.
    run = inner = scale = 1
    for k in range(kept - 1, -1, -1):
        d = order[k]
        joins = k < kept - 1 and order[k + 1] != axis
        joins = joins and (whole[d].size == 1 or whole[d].stride == whole[inner].stride * run)
        at = table.layouts
        while joins and at < table.layouts_end:
            dims = as_layout(at).dims
            joins = dims[d].size <= 1 or dims[d].stride == dims[inner].stride * run
            joins &= dims[order[k + 1]].size == whole[order[k + 1]].size
            at += table.layout_bytes
        if not joins:
            run, inner = 1, d
        if d == axis:
            scale = run
        opens[k] = not joins
        run *= whole[d].size

    rank, at = 0, table.layouts - table.layout_bytes
    while at < table.layouts_end:
        dims = whole if at < table.layouts else as_layout(at).dims
        rank, size = 0, 1
        for k in range(kept):
            d = order[k]
            size *= dims[d].size
            if d == axis:
                table.axis = rank
            if opens[k]:
                sizes[rank], strides[rank] = size, dims[d].stride
                rank, size = rank + 1, 1
        sizes[rank], strides[rank] = 1, 0
        for d in range(rank + 1):
            dims[d].size, dims[d].stride = sizes[d], strides[d]
        at += table.layout_bytes
    table.rank = rank
    if scale > 1:
        for i in range(table.count):
            piece = table.pieces[i]
            piece.start, piece.extent = piece.start * scale, piece.extent * scale

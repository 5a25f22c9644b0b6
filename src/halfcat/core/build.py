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
from halfcat.jit.structs import address_of, never_inline, on_stack, pointer_to, primitive, words_at
from halfcat.jit.system import imax, imin, malloc, select, udiv

as_layout, as_table = pointer_to(PieceLayout), pointer_to(Table)
new_axes, new_view = on_stack(c_int64, AXES), on_stack(View)
wrap_axis, is_skipped = compiled(shapes.wrap_axis), compiled(shapes.is_skipped)
first_difference, first_excess = compiled(shapes.first_difference), compiled(shapes.first_excess)
broadcasts = compiled(shapes.broadcasts)

# No array is this large, but broadcast inputs can claim to be; sums below it cannot overflow.
MAX_BYTES = 1 << 60
#: How many inputs ahead their descriptions are fetched into cache.
LOOKAHEAD = 24


@compiled
def kind_of(dtype_code: int) -> int:
    return dtype_code >> KIND_SHIFT & KIND_MASK


@compiled
def has_one_layout(table: Table) -> bool:
    return table.layouts + table.layout_bytes == table.layouts_end


@compiled
def has_casts(table: Table) -> bool:
    differences = 0
    for at in range(table.layouts, table.layouts_end, table.layout_bytes):
        differences |= as_layout(at).dtype_code ^ table.whole.dtype_code
    return differences != 0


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


def _alike_adder(peek: Any, prefetch_metadata: Any) -> Any:
    @compiled
    def add_alike(pieces: Any, items: Any, count: int, view: View, varies: int, mode: int) -> int:
        """Add pieces for the ``count`` inputs, after the first, while they fit its layout. Returns how many.

        The first is ``pieces[0]``. ``view`` has the layout's geometry, whose size on ``varies`` is free.
        """
        never_inline()
        model, rank, needed, steps = items[0], view.rank, view.sizes, view.strides
        layout, extent, fixed = pieces[0].layout, pieces[0].extent, new_axes()
        total, step, reach = pieces[0].start + extent, 0, view.dtype_code & WIDTH_MASK
        for d in range(rank):  # an input takes `reach` bytes, and `step` more for each further index
            fixed[d] = -(d != varies)
            if fixed[d]:
                reach += (needed[d] - 1) * steps[d] * view.unit
            else:
                step = steps[d] * view.unit
        for i in range(1, count):
            if i + 2 * LOOKAHEAD < count:
                prefetch_metadata(items[i + LOOKAHEAD], items[i + 2 * LOOKAHEAD])
            address, room, sizes, strides = peek(items[i], model, mode)
            if address == 0:
                return i - 1
            changes = 0
            for d in range(rank):
                changes |= (sizes[d] ^ needed[d]) & fixed[d] | strides[d] ^ steps[d]
            extent = sizes[varies] if varies != NO_AXIS else extent
            if changes or not 0 < extent < MAX_BYTES - total or reach + (extent - 1) * step > room:
                return i - 1
            piece = pieces[i]
            piece.address, piece.start, piece.extent, piece.layout = address, total, extent, layout
            total += extent
        return count - 1

    return add_alike


def collector(describe: Any, peek: Any, prefetch_metadata: Any, size_of: Any = common_size) -> Any:
    """Build ``collect`` around those three of a backend's ``Natives``. ``peek`` may be None."""
    add_alike = _alike_adder(peek, prefetch_metadata) if peek else primitive(lambda *_: None)

    @compiled
    def collect(table: Table, arrays: Any, dim: int, mode: int) -> int:
        """Fill in all of the table but the whole's address, element type and strides.

        The caller sets ``table.pieces`` to null first, and frees the pieces afterwards.
        """
        view, needed, steps, vector, stack = new_view(), new_axes(), new_axes(), new_axes(), mode & STACK
        axis = free_axis = varies = count = total = kinds = dtype_code = layout_code = layout_bytes = 0
        order = rank = -1
        layout, pieces, whole, size = as_layout(0), table.pieces, table.whole.dims, arrays.size
        i = -1
        while i + 1 < size:
            i += 1
            if i + 2 * LOOKAHEAD < size:
                prefetch_metadata(arrays.items[i + LOOKAHEAD], arrays.items[i + 2 * LOOKAHEAD])
            status = describe(arrays.items[i], view, mode)
            if status != OK or (mode & FLAT and not flatten(view, vector)):
                return status if status else UNSUPPORTED
            sizes, strides = view.sizes, view.strides
            order &= view.order
            # An input shares the latest layout if it has `needed` and `steps`, but for its size on `varies`.
            changes = (view.dtype_code ^ layout_code) | (view.rank ^ rank)
            for d in range(0 if changes else rank):
                changes |= select(d == varies, 0, sizes[d] ^ needed[d])
                changes |= select(sizes[d] == 1, 0, strides[d] ^ steps[d])
            if changes:
                dtype_code = view.dtype_code if i == 0 or view.dtype_code == dtype_code else 0
                kinds |= 1 << kind_of(view.dtype_code)
                if stack == 0 and is_skipped(sizes, view.rank):
                    continue
                if rank < 0:
                    rank = view.rank
                    axis = wrap_axis(dim, rank + stack)
                    if axis == NO_AXIS or rank > MAX_RANK:
                        return SHAPE_MISMATCH if axis == NO_AXIS else UNSUPPORTED
                    free_axis = NO_AXIS if stack else axis
                    layout_bytes = LAYOUT_HEADER_BYTES + (rank + stack + 1) * DIM_BYTES
                    table.pieces = malloc(size * (PIECE_BYTES + layout_bytes))
                    pieces = table.pieces
                    if address_of(pieces) == 0:
                        return NO_MEMORY
                    table.layouts = address_of(pieces[size])
                    layout = as_layout(table.layouts - layout_bytes)
                elif view.rank != rank or (
                    not mode & PAD and first_difference(sizes, needed, rank, free_axis) != NO_AXIS
                ):
                    return SHAPE_MISMATCH
                layout, layout_code = as_layout(address_of(layout) + layout_bytes), view.dtype_code
                layout.dtype_code, layout.offset = layout_code, 0
                layout.dims[axis].size, layout.dims[axis].stride = 1, 0
                for d in range(rank):
                    slot = layout.dims[d + (stack & (d >= axis))]
                    slot.size, slot.stride = sizes[d], strides[d] * view.unit * (sizes[d] != 1)
                    needed[d], steps[d] = sizes[d], strides[d]
                varies = free_axis if layout.dims[axis].size > 1 else NO_AXIS
            extent = 1 if stack else sizes[axis]
            if extent:
                piece = pieces[count]
                piece.address, piece.start, piece.extent, piece.layout = view.address, total, extent, layout
                count += 1
                total += imin(extent, MAX_BYTES)
                if total >= MAX_BYTES:
                    return UNSUPPORTED
                if not (changes or order or mode & (CUT | FLAT)):  # more of the same are likely to follow
                    view.sizes, view.strides = address_of(needed), address_of(steps)
                    items = words_at(address_of(arrays.items) + 8 * i)
                    added = add_alike(piece, items, size - i, view, varies, mode)
                    i, count = i + added, count + added
                    total = pieces[count - 1].start + pieces[count - 1].extent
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

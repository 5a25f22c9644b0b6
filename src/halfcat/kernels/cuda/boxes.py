"""Compiled: encodes each piece of a simplified table as a box, with its widest access and its tiles."""

from ctypes import c_uint8
from typing import Any

from halfcat.core.build import kind_of
from halfcat.core.table import OPAQUE, WIDTH_MASK, Piece, PieceLayout, Table
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import on_stack, pointer_to
from halfcat.jit.system import ceil_div, imax, imin, memcpy, udiv
from halfcat.kernels.cuda import encoding
from halfcat.kernels.cuda.encoding import (
    AXIS_BYTES,
    BOX_BYTES,
    BOXES,
    CAST_FROM,
    FILL,
    FILL_WORDS,
    LANE_BITS,
    SQUARE,
    SQUARE_BITS,
    VECTOR_BYTES,
    Axis,
    Box,
    Launch,
)

#: A box that would put fewer elements in each square is not transposed through shared memory.
SQUARE_ELEMENTS = 512
#: A row of this many vectors is worth a second box for the elements after its last whole vector.
LONG_VECTORS = 16

as_box, as_bytes, new_axis = pointer_to(Box), pointer_to(c_uint8), on_stack(Axis)
repeat_bits = compiled(encoding.repeat_bits)


@compiled
def cast_from(table: Table, layout: PieceLayout) -> int:
    """The kind that a layout's pieces are cast from, or OPAQUE."""
    return OPAQUE if layout.dtype_code == table.whole.dtype_code else kind_of(layout.dtype_code)


@compiled
def dividing(values: int, vector: int, width: int) -> int:
    """The most elements, up to ``vector``, whose bytes divide each of the numbers or-ed into ``values``."""
    while vector > 1 and values & (vector * width - 1):
        vector >>= 1
    return vector


@compiled
def move_axis(axes: Any, old: int, new: int) -> None:
    """Move an axis towards the front, keeping the order of the others."""
    moved = new_axis()
    memcpy(moved, axes[old], AXIS_BYTES)
    for k in range(old, new, -1):
        memcpy(axes[k], axes[k - 1], AXIS_BYTES)
    memcpy(axes[new], moved, AXIS_BYTES)


@compiled
def outline(box: Box, table: Table, piece: Piece) -> None:
    """Set a box's addresses and axes: the target's fastest first, and those of size 1 last."""
    layout, whole, axes, kept = piece.layout, table.whole.dims, box.axes, 0
    in_whole = table.address + layout.offset + piece.start * whole[table.axis].stride
    in_piece = FILL if piece.address == table.fill else piece.address
    box.source, box.target = (in_whole, in_piece) if table.cut else (in_piece, in_whole)
    source, target = (whole, layout.dims) if table.cut else (layout.dims, whole)
    for d in range(table.rank):
        axes[d].size, axes[d].bits, axes[d].source_step, axes[d].target_step = 1, 0, 0, 0
    for d in range(table.rank - 1, -1, -1):
        size = piece.extent if d == table.axis else layout.dims[d].size
        if size > 1:
            axis, place = axes[kept], kept
            axis.size, axis.source_step, axis.target_step = size, source[d].stride, target[d].stride
            while place and axes[place - 1].target_step > axis.target_step:
                place -= 1
            move_axis(axes, kept, place)
            kept += 1


@compiled
def source_fastest(box: Box, rank: int) -> int:
    """The axis with the source's least step other than 0."""
    axes, fastest = box.axes, 0
    for k in range(1, rank):
        if 0 < axes[k].source_step < axes[fastest].source_step:
            fastest = k
    return fastest


@compiled
def aligned(box: Box, rank: int, along: int, width: int, source_width: int) -> int:
    """The most elements in an access that runs along axis 0 of the target and ``along`` of the source."""
    axes, sources, targets = box.axes, box.source, box.target
    if axes[0].target_step != width or (axes[along].source_step != source_width and box.source != FILL):
        return 1
    for k in range(rank):
        sources |= 0 if k == along else axes[k].source_step
        targets |= 0 if k == 0 else axes[k].target_step
    vector = udiv(VECTOR_BYTES, imax(width, source_width))
    return dividing(targets, dividing(sources, vector, source_width), width)


@compiled
def share_lanes(box: Box, rank: int, vector: int, width: int) -> None:
    """Count axis 0 in vectors, deal a tile's threads out from it, and bring the repeated axis to the front.

    The repeated axis gets the highest bits of a thread's number or none, as the kernel assumes.
    """
    axes, lanes, repeated, room = box.axes, LANE_BITS, rank - 1, 1
    axes[0].size = udiv(axes[0].size, vector)
    axes[0].source_step, axes[0].target_step = axes[0].source_step * vector, axes[0].target_step * vector
    box.path, box.repeat_bits = box.path + vector, repeat_bits(vector * width)
    for k in range(rank):
        axis = axes[k]
        while lanes and 1 << axis.bits < axis.size:
            axis.bits, lanes = axis.bits + 1, lanes - 1
        usable = imin(ceil_div(axis.size, 1 << axis.bits), 1 << box.repeat_bits)
        if usable > room:
            repeated, room = k, usable
    axes[repeated].bits += lanes
    move_axis(axes, repeated, 0)


@compiled
def choose_path(box: Box, tail: Box, rank: int, width: int, source_width: int) -> int:
    """Choose the access and the tiles of an outlined box. Returns 2 if part of it went to ``tail``, or 1."""
    axes, along, wider = box.axes, source_fastest(box, rank), imax(width, source_width)
    length = axes[0].size
    filled = imin(length, 1 << SQUARE_BITS) * imin(axes[along].size, 1 << SQUARE_BITS)
    if along and filled >= SQUARE_ELEMENTS and axes[0].target_step == width < VECTOR_BYTES:
        vector = aligned(box, rank, along, width, source_width)
        whole_vectors = vector * wider == VECTOR_BYTES and (length | axes[along].size) & (vector - 1) == 0
        move_axis(axes, along, 1)
        box.path += SQUARE + (vector if whole_vectors else 1)
        box.repeat_bits = axes[1].bits = SQUARE_BITS
        return 1
    if along:  # keep both sides' fastest axes within a tile, the shorter one first
        move_axis(axes, along, 0 if axes[along].size < length else 1)
        share_lanes(box, rank, 1, wider)
        return 1
    vector = aligned(box, rank, 0, width, source_width)
    rest = length & (vector - 1)
    if rest == 0 or length < LONG_VECTORS * vector:
        share_lanes(box, rank, dividing(length, vector, 1), wider)
        return 1
    memcpy(tail, box, BOX_BYTES + rank * AXIS_BYTES)
    tail.source += (length - rest) * axes[0].source_step
    tail.target += (length - rest) * axes[0].target_step
    tail.axes[0].size = rest
    share_lanes(box, rank, vector, wider)
    share_lanes(tail, rank, 1, wider)
    return 2


@compiled
def boxes_room(table: Table) -> int:
    """The most bytes that ``encode_boxes`` writes."""
    return 8 * FILL_WORDS + 2 * table.count * (BOX_BYTES + table.rank * AXIS_BYTES)


@compiled
def encode_boxes(table: Table, launch: Launch, start: int) -> int:
    """Write the fill and the boxes from the address ``start``, and return the address after them."""
    rank, width = table.rank, table.whole.dtype_code & WIDTH_MASK
    at, box_bytes = start + 8 * FILL_WORDS, BOX_BYTES + rank * AXIS_BYTES
    for i in range(VECTOR_BYTES):
        as_bytes(start)[i] = as_bytes(table.fill)[i & (width - 1)] if table.fill else 0
    launch.kernel, launch.rank = BOXES, rank
    for i in range(table.count):
        piece, box = table.pieces[i], as_box(at)
        outline(box, table, piece)
        box.path = CAST_FROM * cast_from(table, piece.layout)
        for _ in range(
            choose_path(box, as_box(at + box_bytes), rank, width, piece.layout.dtype_code & WIDTH_MASK)
        ):
            box = as_box(at)
            tiles = ceil_div(box.axes[0].size, 1 << (box.axes[0].bits + box.repeat_bits))
            for k in range(1, rank):
                tiles *= ceil_div(box.axes[k].size, 1 << box.axes[k].bits)
            box.first_tile = launch.programs
            launch.programs, launch.count = launch.programs + tiles, launch.count + 1
            at += box_bytes
    return at

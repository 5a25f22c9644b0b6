"""The Triton kernels. Each program copies one tile, found from its number and the encoded table.

Lengths, strides and ranks are read at run time, so a kernel is compiled for its dtypes and not for shapes.
Addresses are int64 until the access. DtypeTable travel as unsigned integers, so that no bit changes.
Where Triton knows of no contiguous axis, it spreads threads along a tensor's first, so that one is chosen
to be close in memory.
"""

# Triton reads a parameter's annotation as its type on the device, so only constants are annotated.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="import-untyped"

import ctypes

import triton
import triton.language as tl

from halfcat.core import table as plan
from halfcat.kernels.cuda import encoding
from halfcat.kernels.cuda.encoding import Axis, Box, Column, Interleave, Outer


def _columns(struct: type[ctypes.Structure], *names: str) -> list[tl.constexpr]:
    """Where each field lies, in words."""
    return [tl.constexpr(getattr(struct, name).offset // 8) for name in names]


FIRST_TILE, SOURCE, TARGET, PATH = _columns(Box, "first_tile", "source", "target", "path")
REPEAT_BITS, AXES = _columns(Box, "repeat_bits", "axes")
SIZE, BITS, SOURCE_STEP, TARGET_STEP = _columns(Axis, "size", "bits", "source_step", "target_step")
WHOLE, OUTERS = _columns(Interleave, "address", "axes")
OUTER_SIZE, OUTER_STEP = _columns(Outer, "size", "step")
COLUMN_ADDRESS, COLUMN_KIND, COLUMN_STEPS = _columns(Column, "address", "kind", "steps")
AXIS_WORDS, OUTER_WORDS = tl.constexpr(encoding.AXIS_BYTES // 8), tl.constexpr(encoding.OUTER_BYTES // 8)

FILL, FILL_WORDS, SQUARE, CAST_FROM = map(
    tl.constexpr, (encoding.FILL, encoding.FILL_WORDS, encoding.SQUARE, encoding.CAST_FROM)
)
LANES, SIDE = tl.constexpr(1 << encoding.LANE_BITS), tl.constexpr(1 << encoding.SQUARE_BITS)
VECTOR_BYTES, INTERLEAVED_ELEMENTS = (
    tl.constexpr(encoding.VECTOR_BYTES),
    tl.constexpr(encoding.INTERLEAVED_ELEMENTS),
)
VECTOR_SIZES = tl.constexpr(encoding.VECTOR_BYTES.bit_length())
OPAQUE, UINT8, FLOAT16, BFLOAT16 = map(tl.constexpr, (plan.OPAQUE, plan.UINT8, plan.FLOAT16, plan.BFLOAT16))
KINDS = tl.constexpr(plan.FLOAT32 + 1)  # the later kinds are cast on the CPU only
KIND_WIDTHS = tl.constexpr(tuple(plan.KIND_WIDTHS.get(kind, 0) for kind in range(KINDS.value)))
#: More indices than a tile has on one axis, and few enough for an int32.
PLENTY = tl.constexpr(1 << 30)

repeat_bits = triton.constexpr_function(encoding.repeat_bits)


@triton.constexpr_function
def source_width(kind, width):
    return width if kind == OPAQUE.value else KIND_WIDTHS.value[kind]


@triton.constexpr_function
def widest(kind, width):
    """The elements in a full vector of the wider side."""
    return VECTOR_BYTES.value // max(width, source_width(kind, width))


@triton.constexpr_function
def word_pointer(width):
    """An element is one word, except that one of 16 bytes is two."""
    return tl.pointer_type(tl.core.get_int_dtype(8 * min(width, 8), signed=False))


@triton.jit
def _cast(bits, source: tl.constexpr, target: tl.constexpr):
    """The bits of one kind as those of another, by way of float32, rounded to nearest and ties to even."""
    if source == OPAQUE:
        result = bits
    else:
        if source == UINT8:
            value = bits.to(tl.float32)
        elif source == FLOAT16:
            value = bits.to(tl.float16, bitcast=True).to(tl.float32)
        elif source == BFLOAT16:
            value = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        else:
            value = bits.to(tl.float32, bitcast=True)
        result = value.to(tl.uint32, bitcast=True)
        if target == FLOAT16:
            result = value.to(tl.float16).to(tl.uint16, bitcast=True)
        elif target == BFLOAT16:  # in integers, because Triton's interpreter would truncate
            rounded = (result + 0x7FFF + (result >> 16 & 1)) >> 16
            result = tl.where(value == value, rounded, 0x7FFF).to(tl.uint16)
    return result


@triton.jit
def _locate(table, box, rank, tile, lane):
    """Each lane's first source and target address, and how many indices of axis 0 it has left, if any."""
    lead = box + AXES
    length = tl.load(lead + SIZE)
    side_bits = tl.load(lead + BITS) + tl.load(box + REPEAT_BITS)
    tiles = ((length - 1) >> side_bits).to(tl.int32) + 1
    first = (tile % tiles).to(tl.int64) << side_bits
    tile //= tiles

    source = tl.load(box + SOURCE)
    source = tl.where(source == FILL, table.to(tl.int64), source).broadcast_to(lane.shape)
    target = tl.load(box + TARGET).broadcast_to(lane.shape)
    inside = lane >= 0
    k = 1
    while k < rank:
        axis = lead + k * AXIS_WORDS
        size = tl.load(axis + SIZE)
        bits = tl.load(axis + BITS).to(tl.int32)
        tiles = ((size - 1) >> bits).to(tl.int32) + 1
        index = ((tile % tiles).to(tl.int64) << bits) + (lane & ((1 << bits) - 1))
        inside &= index < size
        source += index * tl.load(axis + SOURCE_STEP)
        target += index * tl.load(axis + TARGET_STEP)
        tile //= tiles
        lane >>= bits
        k += 1
    index = first + lane
    left = tl.where(inside, tl.minimum(length - index, PLENTY), 0).to(tl.int32)
    return source + index * tl.load(lead + SOURCE_STEP), target + index * tl.load(lead + TARGET_STEP), left


@triton.jit
def _flat(matrix):
    return tl.reshape(matrix, [matrix.shape[0] * matrix.shape[1]])


@triton.jit
def _vectors(first, jump, repeat, width: tl.constexpr, vector: tl.constexpr):
    """Pointers by vector and word, to vectors that are aligned to their own size.

    Repeats and lanes are one axis. Given two, releases of Triton differ in which they spread a warp along.
    """
    starts = _flat(first[None, :] + repeat[:, None] * jump).to(word_pointer(width))
    words = tl.arange(0, vector * ((width + 7) // 8))
    return tl.multiple_of(starts, vector * width)[:, None] + words[None, :]


@triton.jit
def _copy_rows(
    box, source, target, left, kind: tl.constexpr, to: tl.constexpr, width: tl.constexpr, vector: tl.constexpr
):
    """Each lane copies a few vectors, a tile's worth of lanes apart along axis 0."""
    lead = box + AXES
    bits = tl.load(lead + BITS).to(tl.int32)
    repeat = tl.arange(0, 1 << repeat_bits(vector * VECTOR_BYTES // widest(kind, width)))
    mask = _flat((repeat << bits)[:, None] < left[None, :])[:, None]
    sources = _vectors(source, tl.load(lead + SOURCE_STEP) << bits, repeat, source_width(kind, width), vector)
    targets = _vectors(target, tl.load(lead + TARGET_STEP) << bits, repeat, width, vector)
    tl.store(targets, _cast(tl.load(sources, mask), kind, to), mask)


@triton.jit
def _across(starts, index, width: tl.constexpr, vector: tl.constexpr):
    """A tile of pointers that is contiguous across its second axis, from ``starts`` aligned to a vector."""
    return tl.multiple_of(starts.to(word_pointer(width)), vector * width)[:, None] + index[None, :]


@triton.jit
def _down(addresses, width: tl.constexpr, vector: tl.constexpr):
    """A tile of addresses as pointers, given that they run in aligned vectors down its first axis."""
    pointers = tl.max_contiguous(addresses.to(word_pointer(width)), [vector, 1])
    return tl.multiple_of(pointers, [vector * width, width])


@triton.jit
def _copy_square(
    box, source, target, left, kind: tl.constexpr, to: tl.constexpr, width: tl.constexpr, vector: tl.constexpr
):
    """Read a square along the lanes, which are axis 1, and write it along axis 0. Triton turns it between."""
    index = tl.arange(0, SIDE)
    mask = tl.max_constancy(index[None, :] < left[:, None], [vector, vector])
    addresses = source[:, None] + index[None, :] * tl.load(box + AXES + SOURCE_STEP)
    sources = _down(addresses, source_width(kind, width), vector)
    tl.store(_across(target, index, width, vector), _cast(tl.load(sources, mask), kind, to), mask)


@triton.jit
def copy_boxes(table, count, rank, width: tl.constexpr, to: tl.constexpr, sources: tl.constexpr):
    """Carry out ``count`` boxes of ``rank`` axes, whose targets have elements of ``width`` and kind ``to``.

    The grid is the boxes' tiles. Each box has the alignment that its path needs, its kind has a bit in
    ``sources``, and no target overlaps a source. ``table`` is aligned to 16 bytes.
    """
    tile = tl.program_id(0)
    box_words = (rank * AXIS_WORDS + AXES).to(tl.int64)
    box = table + FILL_WORDS
    while count > 1:  # find the last box that starts at or before this tile
        half = count >> 1
        middle = box + half * box_words
        box = tl.where(tl.load(middle + FIRST_TILE) <= tile, middle, box)
        count -= half
    tile -= tl.load(box + FIRST_TILE).to(tl.int32)
    path = tl.load(box + PATH).to(tl.int32)

    if path & SQUARE == 0:
        source, target, left = _locate(table, box, rank, tile, tl.arange(0, LANES))
        for kind in tl.static_range(KINDS):
            for log in tl.static_range(VECTOR_SIZES):
                if sources >> kind & 1 and 1 << log <= widest(kind, width):  # noqa: SIM102  (known when compiled)
                    if path == kind * CAST_FROM + (1 << log):
                        _copy_rows(box, source, target, left, kind, to, width, 1 << log)
    elif width < VECTOR_BYTES:
        reads, writes, room = _locate(table, box, rank, tile, tl.arange(0, SIDE))
        for kind in tl.static_range(KINDS):
            if sources >> kind & 1:
                if path == kind * CAST_FROM + SQUARE + 1:
                    _copy_square(box, reads, writes, room, kind, to, width, 1)
                if path == kind * CAST_FROM + SQUARE + widest(kind, width):
                    _copy_square(box, reads, writes, room, kind, to, width, widest(kind, width))


@triton.jit
def interleave(
    table,
    count,
    rank,
    width: tl.constexpr,
    to: tl.constexpr,
    sources: tl.constexpr,
    cut: tl.constexpr,
    columns: tl.constexpr,
    whole_vector: tl.constexpr,
    piece_vector: tl.constexpr,
):
    """Copy between a whole of ``count`` contiguous columns and the pieces that hold them.

    The whole has ``rank`` more axes, of which the innermost is its rows. The grid is its tiles. Threads
    run along the columns in the whole and along the rows in the pieces. A vector above 1 means that the
    side is contiguous and aligned in that direction, with a length that it divides. A cut does not cast.
    """
    height: tl.constexpr = INTERLEAVED_ELEMENTS // columns
    axes = table + OUTERS
    rows = tl.load(axes + OUTER_SIZE)
    tile = tl.program_id(0)
    tiles = (count - 1) // columns + 1
    column = tile % tiles * columns + tl.arange(0, columns)
    tile //= tiles
    tiles = ((rows - 1) // height).to(tl.int32) + 1
    row = (tile % tiles).to(tl.int64) * height + tl.arange(0, height)
    tile //= tiles

    # Columns past the last borrow its entry, and are masked.
    entry = axes + rank * OUTER_WORDS + tl.minimum(column, count - 1).to(tl.int64) * (rank + COLUMN_STEPS)
    whole = tl.load(table + WHOLE)
    piece = tl.load(entry + COLUMN_ADDRESS)
    k = 1
    while k < rank:
        size = tl.load(axes + k * OUTER_WORDS + OUTER_SIZE).to(tl.int32)
        whole += tile % size * tl.load(axes + k * OUTER_WORDS + OUTER_STEP)
        piece += tile % size * tl.load(entry + COLUMN_STEPS + k)
        tile //= size
        k += 1

    mask = tl.max_constancy((row < rows)[:, None] & (column < count)[None, :], [piece_vector, whole_vector])
    in_whole = _across(whole + row * tl.load(axes + OUTER_STEP), column, width, whole_vector)
    in_pieces = piece[None, :] + row[:, None] * tl.load(entry + COLUMN_STEPS)[None, :]
    if cut:
        tl.store(_down(in_pieces, width, piece_vector), tl.load(in_whole, mask), mask)
    elif to == OPAQUE:
        tl.store(in_whole, tl.load(_down(in_pieces, width, piece_vector), mask), mask)
    else:
        kinds = tl.load(entry + COLUMN_KIND)[None, :]
        values = tl.full([height, columns], 0, in_whole.dtype.element_ty)
        for kind in tl.static_range(KINDS):
            if sources >> kind & 1:
                bits = tl.load(in_pieces.to(word_pointer(source_width(kind, width))), mask & (kinds == kind))
                values = tl.where(kinds == kind, _cast(bits, kind, to), values)
        tl.store(in_whole, values, mask)


@triton.jit
def write_words(table, first, words):
    """Store the tuple ``words``, whose length is a power of two, from ``table[first]``. The grid is 1."""
    index = tl.arange(0, len(words))
    values = index.to(tl.int64)
    for i in tl.static_range(len(words)):
        values = tl.where(index == i, words[i], values)
    tl.store(table + first + index, values)

"""Compiled: finds a table's regime, and encodes it for the kernel that suits it. No data is touched."""

from typing import Any

from halfcat.core.build import as_layout, as_table, kind_of, simplify
from halfcat.core.table import OPAQUE, WIDTH_MASK, Piece, Table
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import pointer_to
from halfcat.jit.system import extern, free, imin, malloc, memset, no_memory, symbol
from halfcat.kernels.cuda import regimes
from halfcat.kernels.cuda.boxes import boxes_room, cast_from, encode_boxes
from halfcat.kernels.cuda.columns import columns_room, encode_columns, is_interleaved
from halfcat.kernels.cuda.encoding import LAUNCH_BYTES, VECTOR_BYTES, Floors, Launch

as_launch, the_floors = pointer_to(Launch), symbol("halfcat_cuda_floors", Floors)
bytearray_of = extern("PyByteArray_FromStringAndSize")


@compiled
def regime_of_piece(table: Table, piece: Piece) -> int:
    """The first regime that one piece of a simplified table would put it in."""
    layout = piece.layout
    if cast_from(table, layout) != OPAQUE:
        return regimes.CAST
    width, whole = layout.dtype_code & WIDTH_MASK, table.whole.dims
    regime, dense, previous, starts = regimes.PLAIN, width, 0, piece.address
    for d in range(table.rank - 1, -1, -1):
        size, stride = piece.extent if d == table.axis else layout.dims[d].size, layout.dims[d].stride
        if size > 1:
            if 0 < stride < previous:
                return regimes.TRANSPOSED
            if stride != dense or (d == table.rank - 1 and whole[d].stride != width):
                regime = regimes.STRIDED
            dense, previous = dense * size, stride
        if d == table.axis:
            starts |= dense
    return imin(regime, regimes.UNALIGNED if starts & (VECTOR_BYTES - 1) else regimes.PLAIN)


@compiled
def classify(address: int) -> int:
    """Simplify a table and set its regime. Nonzero if it would go to the kernels by default."""
    table = as_table(address)
    regime = regimes.MANY if table.count > regimes.BATCHED_PIECES else regimes.PLAIN
    if table.rank > regimes.BATCHED_RANK:
        regime = regimes.HIGH_RANK
    simplify(table)
    for i in range(table.count):
        regime = imin(regime, regime_of_piece(table, table.pieces[i]))
    regime = (
        regimes.PADDED if table.fill else imin(regime, regimes.NARROW) if is_interleaved(table) else regime
    )
    table.regime, nbytes = regime, table.whole.dtype_code & WIDTH_MASK
    for d in range(table.rank):
        nbytes *= table.whole.dims[d].size
    floor = the_floors().cuts[regime] if table.cut else the_floors().joins[regime]
    return 1 if 0 < floor <= nbytes else 0


@compiled
def encode(address: int) -> int:
    """A simplified table as a new bytearray, or 0 with an exception set."""
    table = as_table(address)
    interleaved = is_interleaved(table)
    start = malloc(LAUNCH_BYTES + (columns_room(table) if interleaved else boxes_room(table)))
    if start == 0:
        return no_memory()
    memset(start, 0, LAUNCH_BYTES)
    launch, words, at = as_launch(start), start + LAUNCH_BYTES, table.layouts
    while at < table.layouts_end:
        launch.sources |= 1 << cast_from(table, as_layout(at))
        at += table.layout_bytes
    launch.width = table.whole.dtype_code & WIDTH_MASK
    launch.kind = OPAQUE if launch.sources == 1 << OPAQUE else kind_of(table.whole.dtype_code)
    end = encode_columns(table, launch, words) if interleaved else encode_boxes(table, launch, words)
    encoded = bytearray_of(start, end - start)
    free(start)
    return encoded


def schedule_unit() -> list[Any]:
    return [classify, encode]

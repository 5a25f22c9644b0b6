"""Compiled: kernels that transpose in registers, within a piece or across many."""

from typing import Any

from llvmlite import ir

from halfcat.core.table import PIECE_BYTES
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, primitive
from halfcat.jit.system import emit_prefetch, imin
from halfcat.kernels.cpu.copy.runs import as_block
from halfcat.kernels.cpu.state import (
    DEINTERLEAVE,
    INTERLEAVE,
    PACKED_NEITHER,
    PACKED_SOURCE,
    PACKED_TARGET,
    TRANSPOSE,
    CopyBlock,
)
from halfcat.kernels.simd.vectors import (
    REGISTER_BYTES,
    integers,
    load,
    offset,
    permute,
    regroup,
    shuffle,
    store_all,
)

#: Bytes that an interleave fetches ahead in each piece. Trades waiting against room in the first cache.
PIECE_AHEAD = 256
#: The side of the small square that a transposition falls back on.
THIN = 4


def _transposed(builder: ir.IRBuilder, columns: list[ir.Value], width: int) -> list[ir.Value]:
    """The rows of a matrix, end to end in a few vectors, from a power of two of columns."""
    total = len(columns) * columns[0].type.count
    lanes = min(REGISTER_BYTES // width, max(total // 2, 1))
    parts = regroup(builder, columns, lanes)
    zips = [[i // 2 + start + i % 2 * lanes for i in range(lanes)] for start in (0, lanes // 2)]
    for _ in range(len(columns).bit_length() - 1):  # each riffle moves one bit of the column index
        pairs = zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True)
        parts = [shuffle(builder, a, b, picks) for a, b in pairs for picks in zips]
    return parts


def transpose_unit(family: int, width: int, height: int, breadth: int, packed: int) -> list[Any]:
    """Blocks with contiguous source columns and target rows, in steps of ``height`` by ``breadth``.

    In a INTERLEAVE each source column is a piece: ``source_col`` is the address of the first one's entry in
    the table, and ``source`` an offset into each. In an DEINTERLEAVE the same holds for the target rows.
    """

    def line(builder: ir.IRBuilder, base: ir.Value, step: ir.Value, i: ir.Value, of_pieces: bool) -> Any:
        if of_pieces:
            return builder.add(
                base, load(builder, builder.add(step, builder.mul(i, WORD(PIECE_BYTES))), WORD)
            )
        return builder.add(base, builder.mul(i, step))

    def step(rows: int, cols: int, packed: int) -> Any:
        def build(builder: ir.IRBuilder, *args: ir.Value) -> None:
            target, target_row, source, source_col, row, col, stream, distant = args
            target = builder.add(target, builder.mul(col, WORD(width)))
            source = builder.add(source, builder.mul(row, WORD(width)))
            sources = [
                line(builder, source, source_col, offset(builder, col, i, 1), family == INTERLEAVE)
                for i in range(cols)
            ]
            targets = [
                line(builder, target, target_row, offset(builder, row, i, 1), family == DEINTERLEAVE)
                for i in range(rows)
            ]
            if family != TRANSPOSE and packed == PACKED_NEITHER:  # more streams than the CPU can follow
                with builder.if_then(builder.trunc(distant, ir.IntType(1))):
                    for at in targets if family == DEINTERLEAVE else sources:
                        emit_prefetch(builder, builder.add(at, WORD(PIECE_AHEAD)))
            if packed == PACKED_SOURCE:
                parts = [
                    load(builder, offset(builder, sources[0], i, cols * width), integers(width, cols))
                    for i in range(rows)
                ]
                results = [permute(builder, parts, [*range(i, rows * cols, rows)]) for i in range(rows)]
            else:
                columns = [load(builder, at, integers(width, rows)) for at in sources]
                if packed == PACKED_TARGET:
                    picks = [i % cols * rows + i // cols for i in range(rows * cols)]
                    results = [
                        permute(builder, columns, picks[i * rows : (i + 1) * rows]) for i in range(cols)
                    ]
                    targets = [offset(builder, targets[0], i, rows * width) for i in range(cols)]
                else:
                    results = regroup(builder, _transposed(builder, columns, width), cols)
            store_all(builder, list(zip(targets, results, strict=True)), stream)

        return primitive(build)

    def sweep(rows: int, cols: int, packed: int = PACKED_NEITHER) -> Any:
        """A function that copies a block in steps of this size, and is true, if the block holds one."""
        one_step = step(rows, cols, packed)

        @compiled
        def swept(block: CopyBlock) -> bool:
            last_row, last_col, stream = block.rows - rows, block.cols - cols, block.stream
            # Pieces of one layout differ in width, and so do their rows in a cast's scratch.
            spaced = packed == PACKED_TARGET and block.target_row != cols * width
            if last_row < 0 or last_col < 0 or spaced:
                return False
            target, target_row = block.target, block.target_row
            source, source_col = block.source, block.source_col
            for row in range(0, last_row + rows, rows):
                for col in range(0, last_col + cols, cols):
                    down, across = imin(row, last_row), imin(col, last_col)
                    one_step(target, target_row, source, source_col, down, across, stream, block.distant)
            return True

        return swept

    # The edge of a tile or a piece can leave a block thinner than a full step.
    full, thin, single = sweep(height, breadth, packed), sweep(THIN, THIN), sweep(1, 1)

    @compiled
    def kernel(address: int) -> int:
        block = as_block(address)
        if not full(block) and not thin(block):
            single(block)
        return 0

    return [kernel]

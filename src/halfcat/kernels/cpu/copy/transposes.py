"""Compiled: kernels that transpose in registers, within a piece or across many."""

from itertools import accumulate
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
    CACHE_LINE,
    REGISTER_BYTES,
    SHUFFLE_BYTES,
    concatenate,
    integers,
    load,
    offset,
    permute,
    regroup,
    shuffle,
    store_all,
)

#: Bytes that an interleave prefetches ahead in each piece, and a transposition in each row and column.
#: They trade waiting against room in the first-level cache.
PIECE_AHEAD, LINE_AHEAD = 256, 128
#: The side of the small square that a transposition falls back on.
THIN = 4
#: Rows that lie a multiple of this apart evict each other from the cache, so they are better streamed.
ALIASING_BYTES = 2048


def _riffled(builder: ir.IRBuilder, blocks: list[list[ir.Value]]) -> list[list[ir.Value]]:
    """The rows of small blocks, from their columns. The blocks are transposed side by side in registers."""
    cols, rows = len(blocks[0]), blocks[0][0].type.count
    lanes = min(SHUFFLE_BYTES * 8 // blocks[0][0].type.element.width, max(rows * cols // 2, 1))
    parts = [
        concatenate(builder, [*part])
        for part in zip(*(regroup(builder, b, lanes) for b in blocks), strict=True)
    ]
    total = parts[0].type.count
    zips = [
        [i - i % lanes + half + i % lanes // 2 + i % 2 * total for i in range(total)]
        for half in (0, lanes // 2)
    ]
    for _ in range(cols.bit_length() - 1):  # each riffle moves one bit of the column index
        pairs = zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True)
        parts = [shuffle(builder, a, b, picks) for a, b in pairs for picks in zips]
    apart = zip(*(regroup(builder, [part], lanes) for part in parts), strict=True)
    return [regroup(builder, [*block], cols) for block in apart]


def _transposed(builder: ir.IRBuilder, sources: list[ir.Value], rows: int, width: int) -> list[ir.Value]:
    """The rows of the matrix whose columns start at ``sources``. Both sides are powers of two."""
    height, breadth = min(rows, SHUFFLE_BYTES // width), min(len(sources), SHUFFLE_BYTES // width)
    corners = [(row, col) for row in range(0, rows, height) for col in range(0, len(sources), breadth)]
    together, blocks = REGISTER_BYTES // SHUFFLE_BYTES, []
    for i in range(0, len(corners), together):
        columns = [
            [
                load(builder, offset(builder, at, row, width), integers(width, height))
                for at in sources[col : col + breadth]
            ]
            for row, col in corners[i : i + together]
        ]
        blocks += _riffled(builder, columns)
    across = len(sources) // breadth
    return [
        concatenate(builder, [*parts])
        for i in range(0, len(blocks), across)
        for parts in zip(*blocks[i : i + across], strict=True)
    ]


def transpose_unit(family: int, width: int, height: int, breadth: int, packed: int) -> list[Any]:
    """Blocks with contiguous source columns and target rows, in steps of ``height`` by ``breadth``.

    In an INTERLEAVE each source column is a piece: ``source_col`` is the address of the first one's entry in
    the table, and ``source`` an offset into each. In a DEINTERLEAVE the same holds for the target rows.
    """

    def lines(builder: Any, base: Any, step: Any, first: Any, count: int, of_pieces: bool) -> list[ir.Value]:
        if of_pieces:
            entry = offset(builder, step, PIECE_BYTES, first)
            return [
                builder.add(base, load(builder, offset(builder, entry, i, PIECE_BYTES), WORD))
                for i in range(count)
            ]
        return [
            *accumulate(
                [step] * (count - 1), builder.add, initial=builder.add(base, builder.mul(first, step))
            )
        ]

    def prefetch_lines(
        builder: Any, source: Any, source_col: Any, targets: Any, row: Any, cols: int, stream: Any
    ) -> None:
        """The steps that read one line of each source column share the prefetching of the next."""
        rows = len(targets)
        steps = min(CACHE_LINE // (rows * width), cols)
        first = builder.mul(builder.urem(builder.udiv(row, WORD(rows)), WORD(steps)), WORD(cols // steps))
        for i in range(cols // steps):
            column = builder.add(source, builder.mul(offset(builder, first, i, 1), source_col))
            emit_prefetch(builder, builder.add(column, WORD(LINE_AHEAD)))
        with builder.if_then(builder.icmp_unsigned("==", stream, WORD(0))):
            for at in targets:
                emit_prefetch(builder, builder.add(at, WORD(LINE_AHEAD)))

    def step(rows: int, cols: int, packed: int) -> Any:
        def build(builder: ir.IRBuilder, *args: ir.Value) -> None:
            target, target_row, source, source_col, row, col, stream, distant = args
            target = builder.add(target, builder.mul(col, WORD(width)))
            source = builder.add(source, builder.mul(row, WORD(width)))
            sources = lines(builder, source, source_col, col, cols, family == INTERLEAVE)
            targets = lines(builder, target, target_row, row, rows, family == DEINTERLEAVE)
            if packed == PACKED_NEITHER:  # more streams than the CPU can follow
                with builder.if_then(builder.trunc(distant, ir.IntType(1))):
                    if family == TRANSPOSE:
                        prefetch_lines(builder, sources[0], source_col, targets, row, cols, stream)
                    else:
                        for at in targets if family == DEINTERLEAVE else sources:
                            emit_prefetch(builder, builder.add(at, WORD(PIECE_AHEAD)))
            if packed == PACKED_SOURCE:
                parts = [
                    load(builder, offset(builder, sources[0], i, cols * width), integers(width, cols))
                    for i in range(rows)
                ]
                results = [permute(builder, parts, [*range(i, rows * cols, rows)]) for i in range(rows)]
            elif packed == PACKED_TARGET:
                columns = [load(builder, at, integers(width, rows)) for at in sources]
                picks = [i % cols * rows + i // cols for i in range(rows * cols)]
                results = [permute(builder, columns, picks[i * rows : (i + 1) * rows]) for i in range(cols)]
                targets = [offset(builder, targets[0], i, rows * width) for i in range(cols)]
            else:
                results = _transposed(builder, sources, rows, width)
            store_all(builder, list(zip(targets, results, strict=True)), stream)

        return primitive(build)

    def in_steps(rows: int, cols: int, packed: int = PACKED_NEITHER) -> Any:
        """A function that copies a block in steps of this size, and is true, if the block holds one."""
        one_step, whole_lines = step(rows, cols, packed), cols * width == CACHE_LINE
        # A step that fills the target's lines is repeated down the block until it has used up the source's.
        repeats = CACHE_LINE // (rows * width) if whole_lines else 1

        @compiled
        def copy_block(block: CopyBlock) -> bool:
            last_row, last_col, stream = block.rows - rows, block.cols - cols, block.stream
            # Pieces of one layout differ in width, and so do their rows in a cast's scratch.
            spaced = packed == PACKED_TARGET and block.target_row != cols * width
            if last_row < 0 or last_col < 0 or spaced:
                return False
            target, target_row = block.target, block.target_row
            source, source_col = block.source, block.source_col
            if packed == PACKED_NEITHER and family != DEINTERLEAVE:
                stream |= block.distant and target_row % ALIASING_BYTES == 0
                stream &= whole_lines and (target | target_row) % CACHE_LINE == 0
            for top in range(0, last_row + rows, repeats * rows):
                for col in range(0, last_col + cols, cols):
                    for i in range(repeats):
                        down, across = imin(top + i * rows, last_row), imin(col, last_col)
                        one_step(target, target_row, source, source_col, down, across, stream, block.distant)
                        if down == last_row:
                            break
            return True

        return copy_block

    # The edge of a tile or a piece can leave a block thinner than a full step.
    full, thin, single = in_steps(height, breadth, packed), in_steps(THIN, THIN), in_steps(1, 1)

    @compiled
    def kernel(address: int) -> int:
        block = as_block(address)
        if not full(block) and not thin(block):
            single(block)
        return 0

    return [kernel]

"""Compiled: the copy kernels. Each takes the address of a ``Block`` and returns the flags of its casts.

Source and target never overlap, so a ragged end is finished by repeating a full step that ends on it.
No kernel touches a byte outside the span of the elements that it copies, and none writes between them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.cpu import casts
from halfcat.cpu.permutes import WINDOW, permuted
from halfcat.cpu.state import (
    CACHE_LINE,
    LANES,
    PACKED_NEITHER,
    PACKED_SOURCE,
    PACKED_TARGET,
    READ_AHEAD,
    STREAMED_RUN,
    TRANSPOSE,
    UNWEAVE,
    WEAVE,
    Block,
)
from halfcat.cpu.vectors import (
    REGISTER_BYTES,
    integers,
    load,
    offset,
    permute,
    regroup,
    shuffle,
    store,
    store_all,
)
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, pointer_to, primitive
from halfcat.jit.system import ceiling, emit_prefetch, least, memcpy, prefetch
from halfcat.plan.table import KIND_WIDTHS, PIECE_BYTES

#: From this length a run is worth the call and start-up of memcpy.
LONG_RUN = 2048
#: From this length a run of whole cache lines is streamed. Shorter ones scatter memory's write bursts.
STREAMED_LINES = 256
#: A loop over fewer elements than this costs more than a pass over the block for each of them.
FEW = 6
#: Bytes that a weave fetches ahead in each piece. Trades waiting against room in the first cache.
PIECE_AHEAD = 256
#: The side of the small square that a transposition falls back on.
THIN = 4

as_block = pointer_to(Block)


def _mover(nbytes: int, *, stream: bool = False) -> Any:
    def build(builder: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
        store(builder, target, load(builder, source, integers(1, nbytes)), stream=stream)

    return primitive(build)


move_line, stream_line = _mover(CACHE_LINE), _mover(CACHE_LINE, stream=True)


@primitive
def short_runs(
    builder: ir.IRBuilder, target: ir.Value, source: ir.Value, nbytes: ir.Value, *loops: Any
) -> None:
    """Runs of 1 to 128 bytes: one move each for a power of two, otherwise two that overlap.

    ``loops`` are a count and the two steps, for the outer loop and then for the inner one.
    """

    def each(addresses: Sequence[ir.Value], count: ir.Value, *steps: ir.Value) -> Iterator[list[ir.Value]]:
        with cgutils.for_range(builder, count) as loop:
            yield [
                builder.add(at, builder.mul(loop.index, step))
                for at, step in zip(addresses, steps, strict=True)
            ]

    done = builder.append_basic_block()
    for size in (1, 2, 4, 8, 16, 32, 64):
        vector, last = integers(1, size), builder.sub(nbytes, WORD(size))
        for fits, starts in (("==", [WORD(0)]), ("<", [WORD(0), last]))[: 1 if size == 1 else 2]:
            bound = size if fits == "==" else 2 * size + (size == 64)
            with builder.if_then(builder.icmp_signed(fits, nbytes, WORD(bound))):
                for row in each((target, source), *loops[:3]):
                    for to, start in each(row, *loops[3:]):
                        for at in starts:
                            store(builder, builder.add(to, at), load(builder, builder.add(start, at), vector))
                builder.branch(done)
    builder.branch(done)
    builder.position_at_end(done)


@compiled
def is_streamed(target: int, nbytes: int) -> bool:
    return nbytes >= STREAMED_RUN or (nbytes >= STREAMED_LINES and (target | nbytes) % CACHE_LINE == 0)


@compiled
def runs(address: int) -> int:
    """Any block, as runs of bytes: its rows if they are contiguous, otherwise its elements."""
    block = as_block(address)
    nbytes, count, repeats = block.width, block.cols, block.rows
    target_step, source_step = block.target_col, block.source_col
    target_skip, source_skip = block.target_row, block.source_row
    if count == 1 or (target_step == nbytes and source_step == nbytes):
        nbytes, count, repeats = nbytes * count, repeats, 1
        target_step, source_step = target_skip, source_skip
        if target_step == nbytes and source_step == nbytes:
            nbytes, count = nbytes * count, 1
    elif target_step == nbytes and permuted(
        block.target, block.source, repeats, target_skip, source_skip, count, nbytes, source_step
    ):
        return 0
    elif count < least(repeats, FEW):  # keep the long loop inside
        count, repeats = repeats, count
        target_step, target_skip = target_skip, target_step
        source_step, source_skip = source_skip, source_step
    if nbytes <= 2 * CACHE_LINE:
        done = 0
        while done < repeats and target_step <= WINDOW // 2:
            target, source = block.target + done * target_skip, block.source + done * source_skip
            if not permuted(target, source, count, target_step, source_step, nbytes, 1, 1):
                break
            done += 1
        if not done:
            short_runs(
                block.target,
                block.source,
                nbytes,
                repeats,
                target_skip,
                source_skip,
                count,
                target_step,
                source_step,
            )
        return 0
    last, stream = nbytes - CACHE_LINE, block.stream & is_streamed(block.target | target_step, nbytes)
    ahead = ceiling(READ_AHEAD, nbytes) if block.distant and count > 1 else 0
    for i in range(count):
        target, source = block.target + i * target_step, block.source + i * source_step
        for line in range(0, nbytes if ahead and nbytes < LONG_RUN else 0, CACHE_LINE):
            prefetch(source + ahead * source_step + line)
            if not stream:
                prefetch(target + ahead * target_step + line)
        if nbytes >= LONG_RUN and not stream:
            memcpy(target, source, nbytes)
            continue
        at = -target & CACHE_LINE - 1
        if at:
            move_line(target, source)
        if stream:
            while at <= last:
                stream_line(target + at, source + at)
                at += CACHE_LINE
        while at <= last:
            move_line(target + at, source + at)
            at += CACHE_LINE
        if at < nbytes:
            move_line(target + last, source + last)
    return 0


def runs_unit() -> list[Any]:
    return [runs]


def _along_rows(step: Any, target_width: int, source_step: int) -> list[Any]:
    """A kernel for contiguous target rows, from ``step(lanes)(builder, target, source, stream)``."""
    many, one = primitive(step(LANES)), primitive(step(1))

    @compiled
    def kernel(address: int) -> int:
        block, flags = as_block(address), 0
        cols = block.cols
        for row in range(block.rows):
            target, source = block.target + row * block.target_row, block.source + row * block.source_row
            if cols < LANES:
                for col in range(cols):
                    flags |= one(target + col * target_width, source + col * source_step, 0)
                continue
            # In a long row, the second step starts on a cache line of the target.
            col = (-target & CACHE_LINE - 1) // target_width if cols * target_width >= STREAMED_RUN else 0
            stream = block.stream & is_streamed(target, cols * target_width)
            for head in range(0, col, LANES):
                flags |= many(target + head * target_width, source + head * source_step, 0)
            while col < cols:
                at = least(col, cols - LANES)
                flags |= many(target + at * target_width, source + at * source_step, stream)
                col += LANES
        return flags

    return [kernel]


def line_unit(width: int, stride: int) -> list[Any]:
    """Rows whose source elements lie ``stride`` elements apart: repeated, reversed or every few."""

    def step(lanes: int) -> Any:
        def build(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, stream: ir.Value) -> None:
            low, span = min(0, stride * (lanes - 1)), abs(stride) * (lanes - 1) + 1
            length = 1 << span.bit_length() - 1  # two loads of this length cover the span exactly
            head, tail = (
                load(builder, offset(builder, source, low + start, width), integers(width, length))
                for start in (0, span - length)
            )
            wanted = (i * stride - low for i in range(lanes))
            picks = [i if i < length else i + 2 * length - span for i in wanted]
            row = permute(builder, [head, tail], picks) if stride else shuffle(builder, head, head, picks)
            store_all(builder, [(target, row)], stream)

        return build

    return _along_rows(step, width, stride * width)


def convert_unit(source_kind: int, target_kind: int, like_numpy: int) -> list[Any]:
    """Contiguous rows of one kind into contiguous rows of another."""

    def step(lanes: int) -> Any:
        def build(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, stream: ir.Value) -> ir.Value:
            raw = load(builder, source, integers(KIND_WIDTHS[source_kind], lanes))
            result, flags = casts.cast(builder, raw, source_kind, target_kind, like_numpy)
            store_all(builder, [(target, result)], stream)
            return flags

        return build

    return _along_rows(step, KIND_WIDTHS[target_kind], KIND_WIDTHS[source_kind])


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

    In a WEAVE each source column is a piece: ``source_col`` is the address of the first one's entry in
    the table, and ``source`` an offset into each. In an UNWEAVE the same holds for the target rows.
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
                line(builder, source, source_col, offset(builder, col, i, 1), family == WEAVE)
                for i in range(cols)
            ]
            targets = [
                line(builder, target, target_row, offset(builder, row, i, 1), family == UNWEAVE)
                for i in range(rows)
            ]
            if family != TRANSPOSE and packed == PACKED_NEITHER:  # more streams than the CPU can follow
                with builder.if_then(builder.trunc(distant, ir.IntType(1))):
                    for at in targets if family == UNWEAVE else sources:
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
        def swept(block: Block) -> bool:
            last_row, last_col, stream = block.rows - rows, block.cols - cols, block.stream
            # Pieces of one form differ in width, and so do the rows of the scratch that a cast packs them in.
            spaced = packed == PACKED_TARGET and block.target_row != cols * width
            if last_row < 0 or last_col < 0 or spaced:
                return False
            target, target_row, source, source_col = (
                block.target,
                block.target_row,
                block.source,
                block.source_col,
            )
            for row in range(0, last_row + rows, rows):
                for col in range(0, last_col + cols, cols):
                    down, across = least(row, last_row), least(col, last_col)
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

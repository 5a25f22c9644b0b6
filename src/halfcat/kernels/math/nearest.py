"""Compiled: the builtin that offers rows to each query's heap of its nearest. It takes ``(rows, search)``.

``screen`` rules out most pairs. The others are scored in float64, so a result does not depend on the screen.
All threads share the heaps, whose keys are those of ``topk``, and so each gains from what the others find.
"""

from ctypes import c_int64, sizeof
from typing import Any

from llvmlite import ir

from halfcat.core.status import NO_MEMORY, OK, UNSUPPORTED
from halfcat.core.table import KIND_WIDTHS, WIDTH_MASK
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, pointer_to, primitive, words_at
from halfcat.jit.system import (
    atomic_add,
    atomic_swap,
    ceil_div,
    free,
    imax,
    imin,
    incref,
    malloc,
    udiv,
    unbox,
)
from halfcat.kernels.math.call import Call, as_builtin, step_of
from halfcat.kernels.math.iterator import TARGET, run_parallel
from halfcat.kernels.math.screen import (
    BYTE_PRODUCTS,
    INT,
    QUERIES,
    ROWS,
    SINGLE,
    RowTerms,
    quantizer,
    screener,
)
from halfcat.kernels.math.state import COSINE, EUCLIDEAN, NAN_RANK, QUERY_TERMS, Search
from halfcat.kernels.math.topk import INDEX_MASK, lowest_bit, read_floats, replace_worst
from halfcat.kernels.simd.lanes import DOUBLE, add_lanes, spans, to_doubles
from halfcat.kernels.simd.vectors import (
    CACHE_LINE,
    LANES,
    REGISTER_BYTES,
    Variable,
    doubles,
    lanewise,
    load,
    splat,
    store,
)
from halfcat.runtime.posix import sched_yield

#: Bytes of integers that stay in L1 while all the queries pass by.
PANEL_BYTES = 16 * 1024
#: Products in a task. Trades balance against its first panel, which is not prefetched.
TASK_PRODUCTS, FEWEST_TASKS = 1 << 25, 16
#: Products that take as long as an elementwise addition, and the queries that reading a row counts for.
PRODUCTS_PER_ADDITION, READING = 8, 32
MAGNITUDE, TERMS, TERMS_BYTES = 0x7FFFFFFF, len(QUERY_TERMS), sizeof(RowTerms)

as_search, new_hits = pointer_to(Search), on_stack(c_int64, ROWS)


def _rank(builder: ir.IRBuilder, score: ir.Value) -> ir.Value:
    """A float64 rounded to float32, as an integer that is higher for a higher score."""
    bits = builder.sext(builder.bitcast(builder.fptrunc(score, SINGLE), INT), WORD)
    size = builder.and_(bits, WORD(MAGNITUDE))
    rank = builder.select(builder.icmp_signed("<", bits, WORD(0)), builder.neg(size), size)
    return builder.select(builder.fcmp_unordered("uno", score, score), WORD(NAN_RANK), rank)


def _ranker(kind: int, metric: int | None) -> Any:
    """The rank of a row's score for a float64 query. Without a metric, the score is their product."""

    @primitive
    def rank(builder: ir.IRBuilder, row: Any, query: Any, count: Any) -> ir.Value:
        products, squares = (Variable(builder, splat(doubles(LANES), 0)) for _ in range(2))
        for span in spans(builder, count):
            x, y = (
                to_doubles(builder, span.load(row, ir.IntType(8 * KIND_WIDTHS[kind])), kind),
                span.load(query, DOUBLE),
            )
            products.set(lanewise(builder, "fmuladd", x, y, products.get()))
            x = builder.fsub(x, y) if metric == EUCLIDEAN else x
            squares.set(lanewise(builder, "fmuladd", x, x, squares.get()))
        product, square = add_lanes(builder, products.get()), add_lanes(builder, squares.get())
        norm = builder.call(builder.module.declare_intrinsic("llvm.sqrt", [DOUBLE]), [square])
        if metric == COSINE:
            product = builder.fdiv(
                product, builder.select(builder.fcmp_ordered("==", norm, DOUBLE(0)), DOUBLE(1), norm)
            )
        return _rank(builder, builder.fneg(norm) if metric == EUCLIDEAN else product)

    return rank


@primitive
def raise_floor(builder: ir.IRBuilder, floor: Any, square: Any, rank: Any, is_distance: Any) -> None:
    """To that rank's score; for a distance, to the query's ``square`` less its own. NaN bars nothing."""
    is_negative = builder.icmp_signed("<", rank, WORD(0))
    size = builder.bitcast(builder.trunc(builder.select(is_negative, builder.neg(rank), rank), INT), SINGLE)
    score = builder.select(is_negative, builder.fneg(size), size)
    shifted = builder.fsub(load(builder, square, SINGLE), builder.fmul(size, size))
    store(builder, floor, builder.select(builder.trunc(is_distance, ir.IntType(1)), shifted, score))


@compiled
def offer(search: Search, query: int, key: int) -> None:
    heap, lock = words_at(search.heaps + 8 * search.k * query), search.locks + 8 * query
    if key > heap[0]:
        while atomic_swap(lock, 1):
            sched_yield()
        if key > heap[0]:
            replace_worst(heap, search.k, key)
            is_distance = search.metric == EUCLIDEAN
            raise_floor(search.floors + 4 * query, search.squares + 4 * query, heap[0] >> 32, is_distance)
        atomic_swap(lock, 0)


def kernels_unit(kind: int) -> list[Any]:
    """The tasks that screen with integers of two bytes and, if the CPU multiplies them faster, of one."""
    cosine, distance, product = _ranker(kind, COSINE), _ranker(kind, EUCLIDEAN), _ranker(kind, None)

    @compiled
    def score(search: Search, hits: Any, top: int, rows: int, first_query: int) -> int:
        """Returns the number of pairs."""
        scored, metric, length = 0, search.metric, search.length
        for r in range(rows):
            row = search.address + (top + r) * search.row_step
            bits = hits[r] & (1 << imin(search.count - first_query, 2 * QUERIES)) - 1
            while bits:
                query, bits, scored = first_query + lowest_bit(bits), bits & bits - 1, scored + 1
                at = search.queries + 8 * length * query
                if metric == COSINE:
                    rank = cosine(row, at, length)
                else:
                    rank = distance(row, at, length) if metric == EUCLIDEAN else product(row, at, length)
                offer(search, query, rank << 32 | INDEX_MASK - (search.first + top + r))
        return scored

    def task_of(width: int) -> Any:
        quantize, screen_one, screen_two = quantizer(kind, width), screener(width, 1), screener(width, 2)

        @compiled
        def search_panel(search: Search, integers: int, top: int, rows: int) -> int:
            """Returns the number of pairs that it scored. The next panel is prefetched at an even pace."""
            hits, scored, length, step = new_hits(), 0, search.length, search.row_step
            size, terms = search.row_bytes, integers + search.panel * search.row_bytes
            loads, steps = 2 * ceil_div(length, LANES), ceil_div(length * width, 4)
            pace = ceil_div(ROWS * abs(step), ROWS * loads + steps * ceil_div(search.count, 2 * QUERIES))
            ahead, metric, tolerance = (
                search.address + (top + search.panel) * step,
                search.metric,
                search.tolerance,
            )
            for r in range(rows):
                own, own_terms, row = (
                    integers + r * size,
                    terms + r * TERMS_BYTES,
                    search.address + (top + r) * step,
                )
                quantize(own, own_terms, row, length, metric, tolerance, ahead, pace)
                ahead += loads * pace
            for query in range(0, search.count, 2 * QUERIES):
                block = search.screen + udiv(query, QUERIES) * (TERMS + steps) * REGISTER_BYTES
                floors = search.floors + 4 * query
                for r in range(0, rows, ROWS):
                    own, own_terms = integers + r * size, terms + r * TERMS_BYTES
                    if search.count - query > QUERIES:
                        found = screen_two(hits, own, size, own_terms, block, steps, floors, ahead, pace)
                    else:
                        found = screen_one(hits, own, size, own_terms, block, steps, floors, ahead, pace)
                    scored += score(search, hits, top + r, imin(ROWS, rows - r), query) if found else 0
                    ahead += steps * pace
            return scored

        def task(address: int, number: int) -> int:
            search, scored = as_search(address), 0
            scratch = malloc(CACHE_LINE + search.panel * (search.row_bytes + TERMS_BYTES))
            if scratch == 0:
                search.status = NO_MEMORY
                return 0
            integers = scratch + CACHE_LINE - 1 & -CACHE_LINE
            end = imin((number + 1) * search.task_rows, search.rows)
            for top in range(number * search.task_rows, end, search.panel):
                scored += search_panel(search, integers, top, imin(search.panel, end - top))
            atomic_add(search.scored, scored)
            free(scratch)
            return 0

        return compiled(task, f"task_{width}")

    return [task_of(2), task_of(1)] if BYTE_PRODUCTS else [task_of(2)]


@compiled
def nearest(job: Call, args: Any, count: int) -> int:
    """Without a ``screen``, it only says what kernels there are. The result is ``rows``."""
    x, search = job.views[TARGET], as_search(unbox(args[1]))
    status = read_floats(job, x, args[0])
    if status != OK:
        return status
    search.lanes, search.has_bytes, search.scored[0], search.status = QUERIES, job.kernel.second != 0, 0, OK
    if search.screen:
        if x.sizes[1] > 1 and step_of(x, 1) != x.dtype_code & WIDTH_MASK:
            return UNSUPPORTED
        search.address, search.row_step, search.rows = x.address, step_of(x, 0), x.sizes[0]
        search.row_bytes = search.width * LANES * (ceil_div(search.length, LANES) + 1)
        search.panel = ROWS * ceil_div(PANEL_BYTES, ROWS * search.row_bytes)
        products = search.length * (search.count + READING)
        wanted = imin(udiv(TASK_PRODUCTS, products), udiv(search.rows, FEWEST_TASKS))
        search.task_rows = search.panel * imax(udiv(wanted, search.panel), 1)
        task = job.kernel.second if search.width == 1 else job.kernel.main
        work = udiv(search.rows * products, PRODUCTS_PER_ADDITION)
        run_parallel(task, address_of(search), ceil_div(search.rows, search.task_rows), work)
    job.result = args[0]
    incref(job.result)
    return search.status


def nearest_unit() -> list[Any]:
    return [as_builtin(nearest)]

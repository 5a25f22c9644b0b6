"""The kernels use raw addresses. Here a stray access kills the process, and sizes pass 32 bits."""

import math

import numpy as np
import pytest
from support import (
    CASTABLE,
    SEEDS,
    NumPy,
    as_numpy,
    assert_same,
    dense,
    draw_cast,
    draw_layout,
    draw_shape,
    fenced,
    laid_out,
)

import halfcat as hc
from halfcat import pad_stack
from halfcat.core.table import MAX_RANK
from halfcat.kernels.cpu.schedule import COLD_BYTES, STREAM_BYTES

pytestmark = pytest.mark.usefixtures("kernels_only")


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize("seed", SEEDS)
def test_no_access_outside_the_arrays(seed):
    rng = np.random.default_rng([7, seed])

    def draw(shape, dtype, layout=None):
        layout = layout or draw_layout(rng, NumPy, len(shape), writable=True)
        return fenced(rng, laid_out(rng, NumPy, shape, dtype, layout)[0])

    for _ in range(40):
        rank, count = int(rng.integers(1, 5)), int(rng.choice([1, 2, 3, 5, 17]))
        source = str(rng.choice([*CASTABLE, "int64"]))
        target = draw_cast(rng, source) if source in CASTABLE and rng.random() < 0.3 else source
        shape, layout = draw_shape(rng, rank, int(rng.choice([300, 50_000]))), draw_layout(rng, NumPy, rank)
        inputs = [draw(shape, source, layout) for _ in range(count)]
        dim = int(rng.choice([rank, rng.integers(rank)]))
        expected = np.stack(inputs, dim, dtype=target)

        whole = hc.stack(inputs, dim, out=draw(expected.shape, target))
        assert_same(whole.copy(), expected.copy())
        layout = draw_layout(rng, NumPy, rank, writable=True)
        pieces = hc.unstack(whole, dim, out=[draw(shape, target, layout) for _ in range(count)])
        assert_same(np.stack(pieces, dim).copy(), expected.copy())
        ragged = [fenced(rng, x[..., : rng.integers(1, shape[-1] + 1)]) for x in inputs] + inputs[:1]
        padded = pad_stack(ragged, side="left", out=draw((count + 1, *shape), target))
        assert_same(padded[0, ..., -1].copy(), ragged[0][..., -1].astype(target, order="C"))


def test_results_past_four_gigabytes(backend):
    rows = 2**16 + 1
    wide = backend.broadcast(backend.array(np.arange(rows)[:, None] % 251, "uint8"), (rows, 2**16))
    result = hc.cat([wide, backend.array(np.full((rows, 1), 255), "uint8")], 1)
    assert result.nbytes > 2**32
    assert result[:, -2].tolist() == wide[:, 0].tolist() and result[-1, -1] == 255
    assert hc.split(result.reshape(-1)[:: 2**16 + 1], [rows - 1, 1])[1].tolist() == [(rows - 1) % 251]


def test_large_results_are_streamed_right(backend):
    """Past the size at which stores bypass the cache, through each kernel that streams."""
    rng = np.random.default_rng(8)
    x = backend.array(rng.integers(0, 2048, (2551, 3331)))
    for inputs in ([x, x[:, 1:]], [x[:, :1024]] * 7, [x[:, ::2]] * 4):
        assert_same(hc.cat(inputs, 1), backend.cat(inputs, 1))
    assert_same(hc.cat([x], dtype=backend.dtype("float32")), backend.cast(x, "float32"))
    interleaved = hc.stack([x, x + 1, x], -1)
    assert_same(interleaved, backend.stack([x, x + 1, x], -1))
    assert_same(hc.unstack(interleaved, -1)[1], x + 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_short_rows_of_any_spacing(seed):
    """Those that are permuted several at a time, where the CPU can."""
    rng = np.random.default_rng([8, seed])
    for _ in range(150):
        dtype, rows, cols = rng.choice(["u1", "f2", "i4", "i8"]), rng.integers(1, 300), rng.integers(1, 20)
        row_step, step = rng.choice([-1, 1, 1, 2]), rng.choice([-2, -1, 1, 1, 1, 2, 3, 7])
        stored = dense(rng, NumPy, (rows * abs(row_step), cols * abs(step) + rng.integers(4)), dtype)
        x = stored[::row_step, : cols * abs(step)][:, ::step]
        x = fenced(
            rng, np.broadcast_to(x[: rng.choice([1, rows, rows]), : rng.choice([1, cols, cols])], x.shape)
        )
        around = fenced(rng, dense(rng, NumPy, (rows, cols + rng.choice([0, 1, 5, 70])), dtype))
        expected, part = around.copy(), rng.choice([slice(cols), slice(-cols, None)])
        expected[:, part] = x
        hc.cat([x], out=around[:, part])
        assert_same(around, expected)


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize("seed", SEEDS)
def test_large_joins_of_narrow_pieces(seed):
    """Those that are put together in strips, and streamed."""
    rng = np.random.default_rng([9, seed])
    source, target = rng.choice([("u1", "u1"), ("f2", "f2"), ("f2", "f2"), ("f4", "f2"), ("i8", "i8")])
    widths = rng.integers(1, rng.choice([4, 40, 400]), rng.choice([2, 3, 9, 60][2 * (seed % 4 == 3) :]))
    widths[:] = 1 if seed % 4 == 3 else widths
    middle, layout = int(rng.choice([1, 1, 7, 300])), draw_layout(rng, NumPy, 3)
    rows = (STREAM_BYTES // np.dtype(target).itemsize) // (middle * int(widths.sum())) + 2
    layout[0].sort()
    layout[1][abs(layout[1]) > 1] = 1
    inputs = [fenced(rng, laid_out(rng, NumPy, (rows, middle, width), source, layout)[0]) for width in widths]
    expected = np.ascontiguousarray(np.concatenate(inputs, 2, dtype=target))
    assert_same(hc.cat(inputs, 2, out=fenced(rng, np.zeros_like(expected))), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_narrow_pieces_spill_over_nothing(seed):
    """Short runs are padded and tiles are copied in strips, in joins and cuts, beside memory that stays."""
    rng = np.random.default_rng([11, seed])
    for nbytes, count in ((300_000, 3), (COLD_BYTES, 7), (COLD_BYTES, 300)):
        dtype, middle = np.dtype(rng.choice(["u1", "i2", "i4"])), int(rng.choice([1, 1, 5]))
        widths = rng.integers(1, rng.choice([8, 70]), count).tolist()
        shape = (nbytes // (middle * sum(widths) * dtype.itemsize) + 2, middle)
        inputs = [fenced(rng, rng.integers(0, 100, (*shape, width), dtype)) for width in widths]
        around = fenced(rng, np.full((*shape, sum(widths) + rng.choice([0, 3])), 101, dtype))
        expected, part = around.copy(), np.s_[..., : sum(widths)]
        expected[part] = np.concatenate(inputs, 2)
        hc.cat(inputs, 2, out=around[part])
        assert_same(around, expected)
        pieces = hc.split(around[part], widths, 2, out=[fenced(rng, np.zeros_like(x)) for x in inputs])
        assert all(map(np.array_equal, pieces, inputs))


@pytest.mark.parametrize("seed", SEEDS)
def test_short_innermost_axes(seed):
    """Those that are shuffled as records or taken for wider elements, beside memory that stays."""
    rng = np.random.default_rng([13, seed])
    for draw in range(40):
        dtype, count = np.dtype(rng.choice(["u1", "i2", "i2", "i4", "c16"])), int(rng.choice([1, 2, 3, 9]))
        inner = rng.integers(1, rng.choice([3, 6, 20]), rng.integers(1, 4)).tolist()
        nbytes = STREAM_BYTES // 2 + 1000 if draw == 0 else rng.integers(33_000, 400_000)
        shape = [nbytes // (count * math.prod(inner) * dtype.itemsize) + 2, *inner]
        shape = [3, shape[0] // 3 + 1, *inner] if rng.random() < 0.3 else shape
        dim, alike, inputs = int(rng.choice([0, -1, rng.integers(len(shape))])), rng.random() < 0.6, []
        for i in range(count):
            if i == 0 or not alike:
                order, steps, _ = layout = draw_layout(rng, NumPy, len(shape))
                if rng.random() < 0.8:
                    order[:] = sorted(order, key=lambda d: d if d < len(shape) - len(inner) else len(shape))
                    steps[: -len(inner)] = 1
                if rng.random() < 0.6:
                    steps[:] = 1
                shape[dim] = max(shape[dim] + int(rng.integers(-1, 2)), 1)
            inputs.append(fenced(rng, laid_out(rng, NumPy, shape, dtype.name, layout)[0]))
        joined = np.ascontiguousarray(np.concatenate(inputs, dim))
        skipped = int(rng.choice([0, 5]))
        around = fenced(rng, np.ones(joined.size + 2 * skipped, dtype))
        expected, out = around.copy(), around[skipped:][: joined.size].reshape(joined.shape)
        expected[skipped:][: joined.size] = joined.ravel()
        hc.cat(inputs, dim, out=out)
        assert_same(around, expected)
        pieces = [fenced(rng, np.zeros(x.shape, dtype)) for x in inputs]
        hc.split(out, [x.shape[dim] for x in inputs], dim, out=pieces)
        assert all(piece.tobytes() == x.tobytes() for piece, x in zip(pieces, inputs, strict=True))


@pytest.mark.parametrize("width", [3, 24, 64, 80])
def test_short_runs_are_streamed_right(width):
    """They are put together in scratch. Rows of the result touch or not, and start anywhere in a line."""
    rng = np.random.default_rng([14, width])
    x = fenced(rng, rng.integers(0, 2**15, (12, STREAM_BYTES // (48 * width) + 7, width), "i2"))
    for source in (x.swapaxes(0, 1), x.reshape(-1, 12, width).swapaxes(0, 1)):
        for gap in (0, 1):
            around = np.zeros((len(source), source.shape[1] + gap, width), "i2")
            hc.contiguous(source, out=around[:, gap:])
            assert np.array_equal(around[:, gap:], source) and not around[:, :gap].any()


@pytest.mark.parametrize("dtype", ["u1", "i2", "i8"])
def test_transposes_into_rows_of_whole_cache_lines(dtype):
    """Rows a power of two apart are streamed, if they are aligned."""
    rng = np.random.default_rng(12)
    x = fenced(rng, rng.integers(0, 100, (2048, 1101), dtype)).T
    for start in (0, 1):
        memory = np.zeros(x.size + 128, dtype)
        out = memory[-memory.ctypes.data % 64 // x.itemsize + start :][: x.size].reshape(x.shape)
        assert_same(hc.cat([x], out=out), np.ascontiguousarray(x))


def test_strided_work_past_two_billion_elements():
    rows, cols = 2**16 + 1, 2**15
    x = np.lib.stride_tricks.as_strided((np.arange(rows + cols) % 251).astype("u1"), (rows, cols), (1, 1))
    for run in (lambda: hc.unstack(x[None])[0], lambda: pad_stack([x], multiple=3)[0, :rows]):
        result = run()
        assert result.size > 2**31
        assert_same(result[-3:], x[-3:].copy())
        assert_same(result[:, -1].copy(), x[:, -1].copy())
        del result


def test_the_highest_rank_that_the_kernels_take(backend):
    rng, shape = np.random.default_rng(10), [2] * 12 + [1] * (MAX_RANK - 12)
    x = backend.permute(dense(rng, backend, shape, "int16"), tuple(rng.permutation(MAX_RANK).tolist()))
    for dim in (0, 7, -1):
        assert as_numpy(hc.cat([x, x], dim)).tobytes() == np.concatenate([as_numpy(x)] * 2, dim).tobytes()
        assert as_numpy(hc.stack([x, x], dim)).tobytes() == np.stack([as_numpy(x)] * 2, dim).tobytes()
        assert as_numpy(hc.unstack(x, dim)[0]).tobytes() == as_numpy(x).take(0, dim).tobytes()
    assert as_numpy(pad_stack([x])).tobytes() == as_numpy(x).tobytes()
    ones = backend.cast(x == x, "float16")
    assert float(hc.math.sum(hc.math.sum(hc.math.add(ones, ones), (0, 5)))) == 2**13

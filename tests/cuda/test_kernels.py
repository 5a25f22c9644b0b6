"""The kernels against torch on the same device, bit for bit. HALFCAT_TEST_SEEDS makes these longer."""

import os

import numpy as np
import pytest
import torch
from support import CASTABLE, DTYPES, Torch, assert_same, dense, draw_layout, draw_shape, laid_out, strides_of
from triton.runtime.interpreter import interpreter_builder

import halfcat as hc
from halfcat.backends.torch import cuda as route
from halfcat.kernels.cuda import encoding
from halfcat.padding import pad_stack

pytestmark = pytest.mark.usefixtures("kernels_only")
SEEDS = range(int(os.environ.get("HALFCAT_TEST_SEEDS", "3")))
DRAWS = 12
HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def same(got, expected, **how):
    assert (got.device, strides_of(got)) == (expected.device, strides_of(expected))
    assert_same(got.cpu(), expected.cpu(), **how)


def same_storage(got, expected, **how):
    """The same elements, and the same guards around and between them."""
    same(*(x.new_empty(0).set_(x.untyped_storage()) for x in (got, expected)), **how)


@pytest.fixture
def noise(place):
    rng = np.random.default_rng(0)
    return lambda *shape, dtype="float16": place(dense(rng, Torch, shape, dtype))


@pytest.fixture
def drawn(place):
    def draw(rng, shape, dtype, writable=False):
        return place(
            laid_out(rng, Torch, shape, dtype, draw_layout(rng, Torch, len(shape), writable=writable))[0]
        )

    return draw


def draw_join(rng, drawn, dtypes):
    stack, count = rng.random() < 0.4, int(rng.choice([1, 2, 3, 4, 9]))
    rank = int(rng.integers(1 - stack, 7))
    shape = draw_shape(rng, rank, int(rng.choice([100, 3000, 40_000])) // count)
    dim, inputs = int(rng.choice([-1, rng.integers(-rank - stack, rank + stack)])), []
    for _ in range(count):
        inputs.append(drawn(rng, shape, str(rng.choice(dtypes))))
        if not stack and rng.random() < 0.5:
            shape[dim] = int(rng.integers(rank == 1, shape[dim] + 2))
    return inputs, dim, *((hc.stack, torch.stack) if stack else (hc.cat, torch.cat))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_joins(seed, drawn, launches):
    rng = np.random.default_rng([1, seed])
    for _ in range(DRAWS):
        inputs, dim, ours, theirs = draw_join(rng, drawn, [rng.choice(DTYPES)])
        same(ours(inputs, dim), theirs(inputs, dim))
    assert len(launches) == DRAWS


@pytest.mark.parametrize("seed", SEEDS)
def test_random_casts_fill_out_and_nothing_around_it(seed, drawn, place, launches):
    rng = np.random.default_rng([2, seed])
    for _ in range(DRAWS):
        inputs, dim, ours, theirs = draw_join(rng, drawn, rng.choice(CASTABLE, 2))
        target = str(rng.choice(CASTABLE[1:]))
        expected = theirs([Torch.cast(x, target) for x in inputs], dim)
        state = rng.integers(1 << 30)
        out, twin = (drawn(np.random.default_rng(state), expected.shape, target, True) for _ in range(2))
        assert ours(inputs, dim, out=out) is out
        same_storage(out, twin.copy_(expected), any_nan=True)
    assert len(launches) == DRAWS


@pytest.mark.parametrize("seed", SEEDS)
def test_random_cuts(seed, drawn, launches):
    rng = np.random.default_rng([3, seed])
    for _ in range(DRAWS // 2):
        rank, dtype = int(rng.integers(1, 7)), str(rng.choice(DTYPES))
        x = drawn(rng, draw_shape(rng, rank, int(rng.choice([100, 3000, 40_000]))), dtype)
        dim = int(rng.choice([rank - 1, rng.integers(rank)]))
        cut, arguments, views = hc.unstack, (x, dim), x.unbind(dim)
        if rng.random() < 0.5 or len(views) > 12:
            views = x.tensor_split(sorted(rng.integers(0, x.shape[dim] + 1, rng.choice([0, 1, 4]))), dim)
            cut, arguments = hc.split, (x, [view.shape[dim] for view in views], dim)
        for piece, view in zip(cut(*arguments), views, strict=True):
            same(piece, view.clone(memory_format=torch.contiguous_format))
        outs, twins = (
            [drawn(np.random.default_rng([seed, i]), view.shape, dtype, True) for i, view in enumerate(views)]
            for _ in range(2)
        )
        cut(*arguments, out=outs)
        for out, twin, view in zip(outs, twins, views, strict=True):
            same_storage(out, twin.copy_(view))
    assert len(launches) == DRAWS


@pytest.mark.parametrize("seed", SEEDS)
def test_random_padding(seed, drawn, launches):
    rng = np.random.default_rng([4, seed])
    for _ in range(DRAWS // 2):
        dtypes = (
            rng.choice(CASTABLE, 2)
            if rng.random() < 0.4
            else [rng.choice(["int64", "complex128", *CASTABLE])]
        )
        largest = draw_shape(rng, int(rng.integers(1, 4)), 5000)
        shapes = [largest, *([int(rng.integers(0, size + 1)) for size in largest] for _ in range(2))]
        inputs = [drawn(rng, shape, str(rng.choice(dtypes))) for shape in shapes]
        side = str(rng.choice(["left", "right"]))
        got = pad_stack(inputs, fill=7, side=side, multiple=8)
        expected = got.new_full((3, -(-largest[0] // 8) * 8, *largest[1:]), 7)
        for row, x in zip(expected, inputs, strict=True):
            starts = [(room - size) * (side == "left") for room, size in zip(row.shape, x.shape, strict=True)]
            row[tuple(map(slice, starts, np.add(starts, x.shape)))] = x
        same(got, expected, any_nan=len(dtypes) > 1)
    assert len(launches) == DRAWS // 2


@pytest.fixture
def paths(device, monkeypatch):
    """For each launch of boxes, the path of each box."""
    launcher, seen = route.launcher_of(device), []
    carry_out = launcher.carry_out

    def record(encoded):
        launch = encoding.Launch.from_buffer(encoded)
        first, step = (
            encoding.LAUNCH_BYTES + 8 * encoding.FILL_WORDS,
            encoding.BOX_BYTES + launch.rank * encoding.AXIS_BYTES,
        )
        assert launch.kernel == encoding.BOXES
        seen.append([encoding.Box.from_buffer(encoded, first + i * step).path for i in range(launch.count)])
        carry_out(encoded)

    monkeypatch.setattr(launcher, "carry_out", record)
    return seen


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64", "complex128"])
def test_each_piece_gets_the_widest_access_that_its_alignment_allows(dtype, noise, paths):
    full = 16 // Torch.dtype(dtype).itemsize
    vectors = [1 << log for log in range(full.bit_length())]
    inputs = [noise(9, 80 * full, dtype=dtype)[:, vector : vector + 64 * full] for vector in vectors]
    same(hc.cat(inputs, 1), torch.cat(inputs, 1))
    assert paths == [vectors]


@pytest.mark.parametrize(("spoiled", "vector"), [(None, 8), (0, 2), (1, 2), (2, 2)])
@pytest.mark.parametrize("side", ["source", "target"])
@pytest.mark.parametrize("kind", ["rows", "squares", "interleaved"])
def test_any_unaligned_offset_or_stride_narrows_the_access(
    kind, side, spoiled, vector, noise, launches, request
):
    """``spoiled`` is the offset, the outer stride or the inner one, and is made a multiple of 2 only."""

    def view(shape, of):
        numbers = [8, shape[1] * 128, 72]
        if spoiled is not None and of == side:
            numbers[spoiled] += 2
        return noise(2**15).as_strided(shape, (*numbers[1:], 1), numbers[0])

    out = view((2, 64, 8 if kind == "interleaved" else 64), "target")
    x = view((2, out.shape[2], 64), "source")
    paths = None if kind == "interleaved" else request.getfixturevalue("paths")
    inputs = [x] if kind == "rows" else [x.mT] if kind == "squares" else x.mT.split(1, 2)
    same(hc.cat(inputs, 2, out=out).contiguous(), torch.cat(inputs, 2).contiguous())
    whole_or_none = 8 if vector == 8 else 1
    if kind == "interleaved":
        assert launches[0].constants[-2:] == ((8, whole_or_none) if side == "source" else (whole_or_none, 8))
    else:
        assert paths == [[vector if kind == "rows" else encoding.SQUARE + whole_or_none]]


def test_an_odd_length_costs_only_its_tail(noise, paths):
    inputs = [noise(20_003), noise(5), noise(1000)]
    same(hc.cat(inputs), torch.cat(inputs))
    assert paths == [[8, 1, 1, 8]]


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_transposed_pieces_go_by_squares(dtype, noise, paths):
    inputs = [noise(2, 80, rows, dtype=dtype).mT for rows in (96, 67)]
    same(hc.cat(inputs, 1), torch.cat(inputs, 1))
    assert paths == [[encoding.SQUARE + 16 // inputs[0].itemsize, encoding.SQUARE + 1]]


def test_a_cast_keeps_vectors_and_squares(noise, paths):
    inputs = [noise(40, 64), noise(40, 64, dtype="float32"), noise(64, 40, dtype="bfloat16").T]
    same(hc.cat(inputs, dtype=HALF), torch.cat([x.to(HALF) for x in inputs]), any_nan=True)
    assert [path % encoding.CAST_FROM for path in paths[0]] == [8, 4, encoding.SQUARE + 8]


def test_fills_are_written_in_vectors(noise, paths):
    inputs = [noise(5, 64), noise(2, 64)]
    same(pad_stack(inputs, fill=-2.5), torch.nn.utils.rnn.pad_sequence(inputs, True, -2.5))
    assert paths == [[8, 8, 8]]


@pytest.mark.parametrize(
    ("rows", "widths", "dtype", "vectors"),
    [
        ((2200,), [1] * 2, "float16", (2, 8)),
        ((1101,), [1] * 3, "uint8", (1, 1)),
        ((304,), [1] * 40, "float16", (8, 8)),
        ((700,), [3, 3, 2], "bfloat16", (8, 1)),
        ((2, 3, 40), [2, 1, 4], "float32", (1, 1)),
        ((90,), [1] * 5, "int64", (1, 2)),
    ],
)
def test_narrow_pieces_are_interleaved_and_unwoven(rows, widths, dtype, vectors, noise, launches):
    margins = [size + 1 for size in rows[1:]]  # so that the outer axes do not merge
    inputs = [noise(rows[0], *margins, width, dtype=dtype)[tuple(map(slice, rows))] for width in widths]
    whole = hc.cat(inputs, -1)
    same(whole, torch.cat(inputs, -1))
    for piece, x in zip(hc.split(whole, widths, -1), inputs, strict=True):
        same(piece, x.clone(memory_format=torch.contiguous_format))
    assert [(name, constants[-2:]) for name, _, constants in launches] == [("interleave", vectors)] * 2


def test_narrow_pieces_of_every_kind_are_cast_as_they_are_interleaved(noise, launches):
    inputs = [noise(600, 1 + i, dtype=dtype) for i, dtype in enumerate(CASTABLE)]
    for dtype in (HALF, BRAIN, SINGLE):
        same(hc.cat(inputs, 1, dtype=dtype), torch.cat([x.to(dtype) for x in inputs], 1), any_nan=True)
    assert {launch.name for launch in launches} == {"interleave"}


@pytest.mark.parametrize("target", [HALF, BRAIN, SINGLE])
def test_casts_round_as_torch_does(target, device, launches):
    every = torch.arange(-(2**15), 2**15, device=device).to(torch.int16)
    ties = [
        (every.view(half).float().view(torch.int32) + low) for half, low in ((HALF, 0x1000), (BRAIN, 0x8000))
    ]
    edges = torch.tensor([2049, 2051, 65519.99, 65520, 2.0**-25, 1e-45, 3.4e38], device=device)
    inputs = [
        every.view(HALF),
        every.view(BRAIN),
        every[:256].to(torch.uint8),
        torch.cat(ties).view(SINGLE),
        edges,
    ]
    same(hc.cat(inputs, dtype=target), torch.cat([x.to(target) for x in inputs]), any_nan=True)
    assert len(launches) == 1


def test_hundreds_of_uneven_inputs_take_one_launch_shared_out_by_bytes(noise, launches):
    tile = encoding.THREAD_BYTES << encoding.LANE_BITS
    inputs = [noise(1 + i % 5, 8) for i in range(200)] + [noise(10 * tile // 16, 8)]
    same(hc.cat(inputs), torch.cat(inputs))
    assert [launch.programs for launch in launches] == [200 + 10]


def test_channels_last_and_high_ranks(noise, launches):
    images = [noise(2, 9, 7, channels).permute(0, 3, 1, 2) for channels in (3, 40)]
    same(hc.cat(images, 1), torch.cat(images, 1))
    deep = [noise(*[2, 3] * 5).permute(*range(9, -1, -1)) for _ in range(2)]
    same(hc.stack(deep, 4), torch.stack(deep, 4))
    assert len(launches) == 2


@pytest.mark.parametrize("shape", [(3, 64), (40, 2), (40, 32)], ids=["rows", "interleaved", "squares"])
def test_offsets_beyond_32_bits(shape, device, noise, launches):
    memory = torch.empty(2**32 + 2**28, dtype=torch.uint8, device=device)  # few of its pages are touched
    far = memory.as_strided(shape, (2**32 // (shape[0] - 1) + 16 & -16, 1))
    x = noise(*shape[::-1], dtype="uint8").T if shape == (40, 32) else noise(*shape, dtype="uint8")
    hc.cat([x], 1, out=far)
    assert torch.equal(far, x)
    same(hc.cat([far, far], 1), torch.cat([x.contiguous()] * 2, 1))
    assert len(launches) == 2


def test_an_axis_longer_than_32_bits(device, monkeypatch, noise, launches):
    out, last = torch.empty(2**32 + 70, dtype=torch.uint8, device=device), noise(1, dtype="uint8")
    out[-70:] = ~last
    if device.type == "cpu":  # the interpreter has time for the last program only
        builder, launcher = interpreter_builder, route.launcher_of(device)
        start = launcher.start

        def start_last(name, programs, *rest):
            monkeypatch.setattr(
                builder, "set_grid_idx", lambda *_: setattr(builder, "grid_idx", (programs - 1, 0, 0))
            )
            start(name, 1, *rest)

        monkeypatch.setattr(launcher, "start", start_last)
    hc.cat([last.expand(len(out))], out=out)
    assert (out[-70:] == last).all()
    assert len(launches) == 1

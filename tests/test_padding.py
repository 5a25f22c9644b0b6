import numpy as np
import pytest
import torch
from support import CASTABLE, DTYPES, as_numpy, assert_same, draw_layout, draw_shape, laid_out

import halfcat as hc
from halfcat import pad_stack
from halfcat.backends.numpy.backend import NUMPY
from halfcat.backends.torch.backend import TORCH


@pytest.fixture
def padded_on_kernels(kernels_only, monkeypatch):
    for target in (NUMPY, TORCH):
        monkeypatch.setattr(target, "pad", lambda *_: pytest.fail("the call went to the library"))


def reference(arrays, fill, side, multiple, dtype):
    shape = np.max([array.shape for array in arrays], axis=0)
    shape[0] = -(-shape[0] // multiple) * multiple
    result = np.full((len(arrays), *shape), fill, dtype)
    for row, array in zip(result, arrays, strict=True):
        row[
            tuple(
                slice(n - k, n) if side == "left" else slice(k)
                for k, n in zip(array.shape, shape, strict=True)
            )
        ] = array
    return result


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize("seed", range(6))
def test_random_batches(backend, seed, padded_on_kernels):
    rng = np.random.default_rng([5, seed])
    for _ in range(25):
        rank, count, source = int(rng.integers(1, 5)), int(rng.choice([1, 2, 5, 40])), str(rng.choice(DTYPES))
        target = str(rng.choice(CASTABLE[1:])) if source in CASTABLE and rng.random() < 0.4 else source
        largest, ragged = (
            np.array(draw_shape(rng, rank, int(rng.choice([200, 500_000])) // count)),
            rng.random(rank) < 0.6,
        )
        shapes = [np.where(ragged, rng.integers(i == 0, largest + 1), largest).tolist() for i in range(count)]
        inputs = [
            laid_out(rng, backend, shape, source, draw_layout(rng, backend, rank))[0] for shape in shapes
        ]
        options = {
            "fill": 1,
            "side": str(rng.choice(["left", "right"])),
            "multiple": int(rng.choice([1, 1, 8])),
        }
        expected = reference([as_numpy(x) for x in inputs], **options, dtype=target)

        got, sizes = pad_stack(inputs, **options, dtype=backend.dtype(target), return_sizes=True)
        assert got.is_contiguous() if backend.name == "torch" else got.flags.c_contiguous
        assert_same(as_numpy(got), expected, any_nan=source != target)
        assert_same(sizes, backend.array(shapes, "int64"))

        out, _ = laid_out(
            rng, backend, expected.shape, target, draw_layout(rng, backend, rank + 1, writable=True)
        )
        assert pad_stack(inputs, **options, out=out) is out
        assert_same(as_numpy(out), expected, any_nan=source != target)


def test_fills_that_print_alike_are_told_apart(any_path):
    inputs, coarse = [np.ones(2, "float32"), np.ones(1, "float32")], np.dtype("bfloat16").type(0.1)
    for fill in (coarse, float(repr(coarse))):
        assert hc.pad_stack(inputs, fill=fill)[1, 1] == np.float32(fill)


def test_a_repeated_call_is_still_promoted_and_checked(backend, any_path):
    narrow, wide = backend.array([1], "uint8"), backend.array([2, 300], "int64")
    for _ in range(2):
        assert hc.pad_stack([narrow, narrow[:0]], fill=7).tolist() == [[1], [7]]
        assert hc.pad_stack([narrow, wide], fill=7).tolist() == [[1, 7], [2, 300]]
        assert hc.pad_stack([narrow, wide], fill=-1).tolist() == [[1, -1], [2, 300]]
        with pytest.raises(ValueError, match="cannot hold"):
            hc.pad_stack([narrow], fill=-1)


def test_left_padding_with_an_empty_input(backend, any_path):
    got, sizes = pad_stack([backend.array(x) for x in ([4, 5, 6], [7], [])], side="left", return_sizes=True)
    assert got.tolist() == [[4, 5, 6], [0, 0, 7], [0, 0, 0]]
    assert sizes.tolist() == [[3], [1], [0]]


def test_lists_keep_their_integers():
    assert_same(pad_stack([[4, 5], []], fill=-1), np.array([[4, 5], [-1, -1]]))


def test_two_ragged_dims(backend, any_path):
    got = pad_stack([backend.array(np.ones((1, 3))), backend.array(np.ones((2, 2)))])
    assert got.tolist() == [[[1, 1, 1], [0, 0, 0]], [[1, 1, 0], [1, 1, 0]]]


def test_scalars_all_empty_inputs_and_other_casts(backend, any_path):
    assert pad_stack([backend.array(1), backend.array(2)]).tolist() == [1, 2]
    assert pad_stack([backend.array([]), backend.array([])]).shape == (2, 0)
    assert_same(
        pad_stack([backend.array([1], "int32"), backend.array([2, 3], "int64")]),
        backend.array([[1, 0], [2, 3]], "int64"),
    )


@pytest.mark.parametrize(
    ("fill", "dtype"),
    [
        (-1, "uint8"),
        (0.5, "int64"),
        (float("nan"), "int32"),
        (-1e9, "float16"),
        (2, "bool"),
        (1e3, "float8_e4m3fn"),
        ("a", "float32"),
    ],
)
def test_a_fill_that_is_lost_is_refused(backend, any_path, fill, dtype):
    with pytest.raises(ValueError, match="cannot hold"):
        pad_stack([backend.array([1], dtype), backend.array([1, 1], dtype)], fill=fill)


@pytest.mark.parametrize("fill", [0.1, 0.0, -0.0, float("-inf"), 65504])
def test_a_float_fill_is_rounded(backend, any_path, fill):
    assert_same(pad_stack([backend.array([]), backend.array([1])], fill=fill), backend.array([[fill], [1]]))


def test_errors_name_the_input(backend, any_path):
    with pytest.raises(hc.ShapeError, match="input 1 has rank 2, but rank 1"):
        pad_stack([backend.array([1]), backend.array([[1]])])
    with pytest.raises(ValueError, match="side"):
        pad_stack([backend.array([1])], side="middle")
    with pytest.raises(ValueError, match="multiple"):
        pad_stack([backend.array([1])], multiple=0)
    with pytest.raises(TypeError, match="input 1"):
        pad_stack([np.ones(2), torch.ones(1)][:: 1 if backend.name == "numpy" else -1])


@pytest.mark.parametrize("side", ["left", "right"])
def test_gradients(side, padded_on_kernels):
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3), (4, 1), (0, 2))
    ]

    def square(*tensors):
        return pad_stack(tensors, side=side, fill=2, multiple=3) ** 2

    assert torch.autograd.gradcheck(square, inputs)
    assert torch.autograd.gradgradcheck(square, inputs)


def test_under_compile_and_vmap():
    inputs = [torch.randn(3, 2), torch.randn(3, 5)]
    expected = pad_stack(inputs, fill=1)
    assert_same(
        torch.compile(lambda xs: pad_stack(xs, fill=1), backend="eager", fullgraph=True)(inputs), expected
    )
    assert torch.equal(torch.vmap(lambda a, b: pad_stack([a, b], fill=1), out_dims=1)(*inputs), expected)


def test_fills_are_checked_and_rounded_under_a_mode_too():
    with torch.device("cpu"):
        with pytest.raises(ValueError, match="cannot hold"):
            pad_stack([torch.ones(2, dtype=torch.uint8)], fill=-1)
        assert pad_stack([torch.ones(0), torch.ones(1)], fill=-3.4028235e38)[0, 0] == torch.finfo().min


def test_dates_keep_their_unit():
    days = np.array(["2001-01-01"], "M8[us]")
    for unit in ("ns", "D"):
        assert pad_stack([days[:0], days], fill=np.datetime64("2020-01-01", unit))[0, 0] == np.datetime64(
            "2020-01-01"
        )
    with pytest.raises(ValueError, match="cannot hold"):
        pad_stack([days], fill=np.datetime64(1, "ns"))


def test_numpy_promotes_all_inputs_at_once():
    inputs = [np.ones(1, dtype) for dtype in ("int16", "uint16", "float32")]
    assert_same(pad_stack(inputs), np.stack(inputs))


def test_an_input_without_rows_takes_the_rank_and_dtype_of_the_others(backend, any_path):
    nothing = backend.library.asarray([])
    for rows in (backend.array([[2**62 + 1, 2]], "int64"), backend.array([2**62 + 1], "int64")):
        padded, sizes = pad_stack([nothing, rows], fill=-1, return_sizes=True)
        assert_same(padded, backend.stack([rows * 0 - 1, rows]))
        assert sizes.tolist() == [[0] * rows.ndim, [*rows.shape]]


def test_listed_integers_past_int64_are_exact_or_refused():
    rows = [[2**53 + 1, 2**63 + 1], (7,)]
    with pytest.raises(OverflowError, match="input 0"):
        pad_stack(rows)
    assert pad_stack(rows, dtype=np.uint64).tolist() == [rows[0], [7, 0]]
    mixed = [[np.uint64(2**63 + 1), 1]]
    with pytest.raises(OverflowError, match="input 0"):
        pad_stack(mixed)
    assert pad_stack(mixed, dtype=np.uint64).tolist() == [[2**63 + 1, 1]]

import numpy as np
import pytest
import torch
from support import Torch, as_numpy, assert_same, dense

import halfcat as hc

pytestmark = pytest.mark.usefixtures("any_path")


def lengths(pieces):
    return [len(piece) for piece in pieces]


@pytest.mark.parametrize("extent", [0, 1, 5, 6, 13])
def test_sizes_are_torchs(backend, extent):
    x, reference = backend.array(np.arange(extent)), torch.arange(extent)
    for n in (1, 2, 4, 6, 20):
        assert lengths(hc.split(x, n)) == lengths(reference.split(n))
        assert lengths(hc.chunk(x, n)) == lengths(reference.chunk(n))
    assert [piece.tolist() for piece in hc.unstack(x)] == list(range(extent))


def test_an_empty_out_may_have_any_strides(any_path):
    out = [torch.zeros(3, 2), torch.zeros(0).as_strided((3, 0), (0, 0))]
    assert hc.split(torch.ones(3, 2), [2, 0], 1, out=out)[0].sum() == 6


def test_out_is_checked_piece_by_piece(backend, any_path):
    x = backend.array(np.arange(12).reshape(2, 6))
    for sizes, widths in (([2, 4], [4, 2]), ([6, 0], [0, 6]), ([3, 3], [3, 0, 3])):
        out = [backend.array(np.ones((2, width))) for width in widths]
        with pytest.raises(hc.ShapeError):
            hc.split(x, sizes, 1, out=out)
        assert all((piece == 1).all() for piece in out)


def test_sizes_may_be_arrays(backend):
    x = backend.array(np.arange(6))
    for sizes in (np.array([2, 4]), torch.tensor([2, 4]), (np.int8(2), 4), iter([2, 4])):
        assert lengths(hc.split(x, sizes)) == [2, 4]
    assert lengths(hc.split(x, np.int64(4))) == [4, 2]
    with pytest.raises(TypeError):
        hc.split(x, [2.0, 4.0])


def test_pieces_are_copies_that_join_back(backend):
    x = dense(np.random.default_rng(0), backend, (4, 6, 5))
    before = as_numpy(x).copy()
    for dim in (0, 1, -1):
        assert_same(hc.cat(hc.split(x, 4, axis=dim), dim), x)
        assert_same(hc.stack(hc.unstack(x, dim), dim), x)
        for piece in hc.chunk(x, 1, dim):
            piece[...] = 0
    assert_same(as_numpy(x), before)


@pytest.mark.parametrize(
    ("cut", "error", "message"),
    [
        (lambda x: hc.split(x, [2, 3]), hc.ShapeError, "add up to 5, but the input has size 6"),
        (lambda x: hc.split(x, [7, -1]), hc.ShapeError, "size 1 is -1"),
        (lambda x: hc.split(x, 0), hc.ShapeError, "piece length is 0"),
        (lambda x: hc.chunk(x, 0), hc.ShapeError, "number of chunks is 0"),
        (lambda x: hc.unstack(x, 1), hc.AxisError, "dim 1 is out of range for the input of rank 1"),
        (lambda x: hc.split(x[0, ...], 1), hc.AxisError, "rank 0"),
        (lambda x: hc.split(x, 3, out=[x[:3]]), hc.ShapeError, "out holds 1 arrays, but there are 2"),
        (lambda x: hc.split(x, 3, out=[x[3:], x[:2]]), hc.ShapeError, r"out 1 has shape \(2,\)"),
        (lambda x: hc.split(x, 3, out=[x[3:], x[:3] > 0]), TypeError, "out 1 has dtype"),
    ],
)
def test_errors_leave_everything_untouched(backend, cut, error, message):
    x = backend.array(np.arange(6))
    with pytest.raises(error, match=message):
        cut(x)
    assert x.tolist() == list(range(6))


def test_out_is_filled_for_what_the_kernels_leave_to_the_backend():
    negated = torch.tensor([[1j, 2j], [3j, 4j]]).conj().imag
    for cut in (
        lambda out: hc.unstack(negated, 1, out=out),
        lambda out: hc.split(negated.T.flatten(), 2, out=out),
    ):
        assert [piece.tolist() for piece in cut([torch.zeros(2), torch.zeros(4)[::2]])] == [
            [-1, -3],
            [-2, -4],
        ]
    assert hc.unstack(np.array(["a", "b"]), out=[np.array(""), np.array("")])[1] == "b"


def test_out_may_overlap_the_input(backend):
    x = backend.array([1, 2, 3, 4])
    hc.split(x, 2, out=[x[2:], x[:2]])
    assert x.tolist() == [3, 4, 1, 2]


def test_a_read_only_out_is_found_before_any_is_written():
    first = np.zeros(1)
    with pytest.raises(ValueError, match="out 1 is read-only"):
        hc.split(np.ones(2), 1, out=[first, np.frombuffer(bytes(8))])
    assert first[0] == 0


def test_torch_resizes_an_empty_out():
    out = hc.split(Torch.array([1, 2, 3]), 2, out=[Torch.array([]), Torch.array([0])])
    assert [piece.tolist() for piece in out] == [[1, 2], [3]]


def test_unused_pieces_get_zero_gradients():
    x = torch.ones(2, 3, dtype=torch.half, requires_grad=True)
    hc.split(x, [1, 2], 1)[1].mul_(2).sum().backward()
    assert x.grad.tolist() == [[0, 2, 2]] * 2


def test_lists_and_masked_arrays():
    assert hc.split([1, 2, 3], 2)[1].tolist() == [3]
    assert hc.split(np.ma.array([1, 2], mask=[False, True]), 1)[1].tolist() == [None]

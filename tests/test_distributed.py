"""Three real processes on loopback. Each test's inner function runs on all of them."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest
import torch
import torch.distributed as dist

import halfcat as hc
from halfcat.distributed import all_gather_cat, scatter_split

RANKS, SIZES = 3, (2, 0, 1)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
SERVE = """
import sys, cloudpickle, torch, torch.distributed as dist
from datetime import timedelta
from multiprocessing.connection import Connection
rank, store, pipe = int(sys.argv[1]), sys.argv[2], Connection(int(sys.argv[3]))
torch.set_num_threads(1)
dist.init_process_group("gloo", store, timedelta(seconds=100), world_size=3, rank=rank)
for work in iter(pipe.recv, None):
    try:
        pipe.send_bytes(cloudpickle.dumps(work(rank)))
    except Exception as error:
        pipe.send(error)
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """Runs ``work(rank)`` on every rank, and returns what each returned or raised."""
    store, pipes, processes = (tmp_path_factory.mktemp("ranks") / "store").as_uri(), [], []
    for rank in range(RANKS):
        ours, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-c", SERVE, str(rank), store, str(theirs.fileno())]
        processes.append(subprocess.Popen(command, pass_fds=[theirs.fileno()], env=os.environ | LOOPBACK))
        theirs.close()
        pipes.append(ours)

    def run(work):
        for pipe in pipes:
            pipe.send_bytes(cloudpickle.dumps(work))
        assert all(pipe.poll(120) for pipe in pipes), "a rank hangs"
        return [pipe.recv() for pipe in pipes]

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield run
    for process in processes:
        process.kill()
        process.wait()


def piece(rank, dim=0, dtype=torch.float16, sizes=SIZES):
    shape = [3, 4, 5]
    shape[dim] = sizes[rank]
    return (torch.rand(shape, generator=torch.Generator().manual_seed(rank)) * 9).to(dtype)


def whole(dim=0, dtype=torch.float16, sizes=SIZES):
    return torch.cat([piece(rank, dim, dtype, sizes) for rank in range(RANKS)], dim)


def assert_each(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_uneven_rows_arrive_in_rank_order(on_ranks):
    got = on_ranks(lambda rank: all_gather_cat(torch.full((SIZES[rank], 3), rank)).tolist())
    assert got == [[[0, 0, 0], [0, 0, 0], [2, 2, 2]]] * RANKS


@pytest.mark.parametrize("sizes", [SIZES, (0, 0, 0), (1500, 4000, 1)])
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int16, torch.complex64])
def test_gather_and_its_inverse(on_ranks, sizes, dim, dtype):
    def work(rank):
        joined = all_gather_cat(piece(rank, dim, dtype, sizes), dim)
        mine = scatter_split(joined if rank == 2 else None, sizes if rank else None, axis=dim, src=2)
        assert joined.is_contiguous() and mine.is_contiguous()
        assert mine.untyped_storage().nbytes() == mine.nbytes
        return joined, mine

    expected = whole(dim, dtype, sizes)
    assert_each(on_ranks(work), [(expected, piece(rank, dim, dtype, sizes)) for rank in range(RANKS)])


@pytest.mark.parametrize("dim", [0, 1])
def test_views_of_any_kind(on_ranks, dim):
    def view(rank):
        z = torch.complex(torch.arange(4.0), torch.arange(4.0) + 1).reshape(2, 2)
        return [z.T, z.conj(), z[0].expand(2, 2)][rank]

    def work(rank):
        cut = scatter_split(view(1), [1, 0, 1], dim)
        return all_gather_cat(view(rank), dim), all_gather_cat(view(rank).imag, dim), cut

    expected = torch.cat([view(rank) for rank in range(RANKS)], dim)
    assert_each(on_ranks(work), [(expected, expected.imag, cut) for cut in view(1).split([1, 0, 1], dim)])


def test_a_tensor_of_shape_0_is_skipped_and_long_shapes_fit(on_ranks):
    shape = (2, *[1] * 40)

    def work(rank):
        x = torch.ones(shape if rank else 0, requires_grad=True)
        with mock.patch("halfcat.distributed.wire.MESSAGE_BYTES", 100):
            joined = all_gather_cat(x, 1)
        joined.sum().backward()
        return joined.shape, x.grad.shape, x.grad.sum().item()

    assert on_ranks(work) == [((2, 2, *shape[2:]), *own) for own in [((0,), 0), (shape, 6), (shape, 6)]]


def test_no_padding_is_sent(on_ranks):
    def work(rank):
        with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batches:
            all_gather_cat(piece(rank, 1), 1)
        _, (data,) = (call.args for call in batches.call_args_list)
        return sum(operation.tensor.nbytes for operation in data if operation.op is dist.isend)

    assert on_ranks(work) == [(RANKS - 1) * piece(rank, 1).nbytes for rank in range(RANKS)]


@pytest.mark.parametrize("dim", [0, 2])
def test_gradients_are_summed_back_to_their_owners(on_ranks, dim):
    def work(rank):
        x = piece(rank, dim, torch.float64).requires_grad_()
        (first,) = torch.autograd.grad(((rank + 1) * all_gather_cat(x, dim) ** 2).sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), x)
        return first.detach(), second

    pieces = [piece(rank, dim, torch.float64) for rank in range(RANKS)]
    torch.testing.assert_close(on_ranks(work), [(12 * x, torch.full_like(x, 12)) for x in pieces])


def test_half_gradients_are_rounded_once(on_ranks):
    def work(rank):
        x = torch.ones(1, dtype=torch.float16, requires_grad=True)
        all_gather_cat(x).backward(torch.full((3,), [2048, 1, 1][rank], dtype=torch.float16))
        return x.grad.item()

    assert on_ranks(work) == [2050] * RANKS


def test_a_rank_that_needs_no_gradient_still_contributes(on_ranks):
    def work(rank):
        x = piece(rank).requires_grad_(rank == 0)
        all_gather_cat(x).mul_(2).sum().backward()
        return x.grad if x.grad is None else x.grad.unique().tolist()

    assert on_ranks(work) == [[6], None, None]


@pytest.mark.parametrize("dim", [0, 1])
def test_gradients_of_a_scatter_are_gathered_on_the_source(on_ranks, dim):
    def work(rank):
        x = whole(dim).requires_grad_() if rank == 1 else None
        scatter_split(x, SIZES, dim, src=1).backward(piece(rank, dim))
        return x.grad if rank == 1 else torch.empty(0)

    assert_each(on_ranks(work), [torch.empty(0), whole(dim), torch.empty(0)])


def test_gradients_pass_through_a_gather_and_a_scatter(on_ranks):
    def work(rank):
        x = piece(rank).requires_grad_()
        scatter_split(all_gather_cat(x) * 2, SIZES).backward(piece(rank))
        return x.grad

    assert_each(on_ranks(work), [2 * piece(rank) for rank in range(RANKS)])


def test_inside_a_compiled_function(on_ranks):
    def work(rank):
        x = piece(rank, 1).requires_grad_()
        joined = torch.compile(lambda x: all_gather_cat(x * 2, 1) / 2, backend="eager")(x)
        joined.sum().backward()
        return joined.detach(), x.grad

    assert_each(on_ranks(work), [(whole(1), torch.full_like(piece(rank, 1), 3)) for rank in range(RANKS)])


def test_subgroups_use_global_ranks(on_ranks):
    def work(rank):
        pair, alone = dist.new_group([1, 2]), dist.new_group([2])
        joined = all_gather_cat(torch.full((rank,), rank), group=pair)
        mine = scatter_split(joined, [2, 1], src=2, group=pair)
        return joined.tolist(), (all_gather_cat(mine, group=alone) if rank == 2 else mine).tolist()

    outsider, *members = on_ranks(work)
    assert members == [([1, 2, 2], [1, 2]), ([1, 2, 2], [2])]
    assert repr(outsider) == "ValueError('rank 0 is not a member of the group')"


X = torch.ones(3, 3)
GATHER = (all_gather_cat, X)
SCATTER = (scatter_split, X, [1, 1, 1])


@pytest.mark.parametrize(
    ("usual", "odd", "error", "message"),
    [
        (GATHER, (all_gather_cat, X[:, :2]), hc.ShapeError, "on rank 1 has size 2 in dim 1, but size 3"),
        (GATHER, (all_gather_cat, X[0]), hc.ShapeError, "on rank 1 has rank 1"),
        (GATHER, (all_gather_cat, X.half()), TypeError, "rank 1 has dtype float16, but float32 is needed"),
        (GATHER, (all_gather_cat, X, 1), hc.ShapeError, "rank 1 has dim 1, but 0 is needed"),
        (GATHER, (all_gather_cat, X, 5), hc.AxisError, "dim 5 is out of range"),
        (GATHER, (all_gather_cat, X, "0"), TypeError, "on rank 1: 'str' object"),
        (GATHER, (all_gather_cat, None), TypeError, "on rank 1: x must be a torch tensor, not a NoneType"),
        (GATHER, (all_gather_cat, X.to_sparse()), TypeError, "on rank 1: x must be a dense tensor"),
        (GATHER, (all_gather_cat, X.to("meta")), TypeError, "on rank 1: x is on meta"),
        (GATHER, (lambda: all_gather_cat(X, 1, axis=1),), TypeError, "on rank 1: give dim or axis"),
        (GATHER, SCATTER, RuntimeError, "rank 1 has call scatter_split"),
        (
            (all_gather_cat, X.clone().requires_grad_()),
            (lambda: torch.no_grad()(all_gather_cat)(X),),
            RuntimeError,
            "disabled on rank 1",
        ),
        (SCATTER, (scatter_split, None, [1, 2, 0]), hc.ShapeError, "rank 1 has sizes [1, 2, 0]"),
        (SCATTER, (*SCATTER, 0, 1), ValueError, "rank 1 has src 1, but 0 is needed"),
        ((*SCATTER, 0, 7), None, ValueError, "src is 7"),
        ((scatter_split, X, [1, 2]), None, hc.ShapeError, "one for each of 3 ranks"),
        ((scatter_split, X, [1, 1, 2]), None, hc.ShapeError, "the sizes add up to 4"),
        ((scatter_split, None, [1, 1, 1]), None, TypeError, "on rank 0: x must be a torch tensor"),
    ],
)
def test_a_mismatch_raises_the_same_error_everywhere(on_ranks, usual, odd, error, message):
    def work(rank):
        function, *arguments = odd if odd and rank == 1 else usual
        return function(*arguments)

    errors = on_ranks(work)
    assert [type(raised) for raised in errors] == [error] * RANKS
    assert len(set(map(str, errors))) == 1 and message in str(errors[0])
    assert on_ranks(lambda rank: all_gather_cat(torch.tensor([rank])).tolist()) == [[0, 1, 2]] * RANKS


def test_the_torchrun_example():
    example = Path(__file__).parents[1] / "examples" / "uneven_ranks.py"
    launch = [
        "--nproc-per-node=3",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, example]
    environment = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "gradients match a single process" in done.stdout

"""``all_gather_cat`` and ``scatter_split`` on three gloo ranks over loopback, against padding.

Each rank is a process with one thread, as under torchrun. A call's time is that of its slowest rank.
"""

import multiprocessing
import os
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from multiprocessing.connection import Connection
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import filled, in_backend, torch
from halfcat.bench.measure import Case, Contest, Settings, Target, wall_clock

RANKS = 3
UNEVEN, EVEN, SMALL = "uneven", "nearly even", "small"
BACKWARD, SCATTER = "forward and backward", "scatter"
TARGETS = (
    Target("uneven sizes against pad, all_gather, trim, cat", 2, lambda row: row.group == UNEVEN),
    Target("worst case", 0.9, combine=min),
)


class Work(NamedTuple):
    sizes: tuple[int, ...]
    width: int
    dim: int = 0
    scatter: bool = False
    backward: bool = False


def _padded(x: Any, size: int, dim: int) -> Any:
    if x.shape[dim] == size:
        return x.contiguous()
    padded = x.new_empty((*x.shape[:dim], size, *x.shape[dim + 1 :]))
    padded.narrow(dim, 0, x.shape[dim]).copy_(x)
    return padded


def _padded_gather(x: Any, work: Work) -> Any:
    counts = [torch.zeros(1, dtype=torch.int64) for _ in range(RANKS)]
    torch.distributed.all_gather(counts, torch.tensor([x.shape[work.dim]]))
    sizes = [int(count) for count in counts]
    padded = _padded(x, max(sizes), work.dim)
    parts = [torch.empty_like(padded) for _ in sizes]
    torch.distributed.all_gather(parts, padded)
    joined = torch.cat([part.narrow(work.dim, 0, n) for part, n in zip(parts, sizes, strict=True)], work.dim)
    if not work.backward:
        return joined
    rank, grad = torch.distributed.get_rank(), torch.ones_like(joined)
    torch.distributed.all_reduce(grad)
    return grad.narrow(work.dim, sum(sizes[:rank]), sizes[rank]).contiguous()


def _padded_scatter(x: Any, work: Work) -> Any:
    rank, sizes = torch.distributed.get_rank(), torch.tensor(work.sizes)
    torch.distributed.broadcast(sizes, 0)
    longest = int(sizes.max())
    parts = None if rank else [_padded(part, longest, work.dim) for part in x.split(work.sizes, work.dim)]
    mine = x.new_empty((work.width, longest) if work.dim else (longest, work.width))
    torch.distributed.scatter(mine, parts)
    return mine.narrow(work.dim, 0, int(sizes[rank])).contiguous()


def _ours(x: Any, work: Work) -> Any:
    if work.scatter:
        return hc.distributed.scatter_split(x, work.sizes, work.dim)
    x = x.detach().requires_grad_(work.backward)
    joined = hc.distributed.all_gather_cat(x, work.dim)
    return torch.autograd.grad(joined, x, torch.ones_like(joined))[0] if work.backward else joined


@lru_cache(maxsize=1)
def _input(work: Work, rank: int) -> Any:
    size = sum(work.sizes) if work.scatter else work.sizes[rank]
    shape = (work.width, size) if work.dim else (size, work.width)
    return in_backend("torch", filled(shape, salt=rank)) if size else torch.empty(shape, dtype=torch.float16)


def _serve(rank: int, store: str, orders: Connection) -> None:
    """Answer each order with its time, or if it asks for no repeats, with a digest of the result."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", Path(store).as_uri(), rank=rank, world_size=RANKS)
    for method, work, repeats in iter(orders.recv, None):
        call = partial(method, _input(work, rank), work)
        torch.distributed.barrier()
        if repeats:
            orders.send(wall_clock(call, repeats))
        else:
            result = call()
            orders.send((tuple(result.shape), zlib.crc32(result.numpy())))
    torch.distributed.destroy_process_group()


@contextmanager
def _ranks() -> Iterator[list[Connection]]:
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    with tempfile.TemporaryDirectory(prefix="halfcat-") as folder:
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            processes.append(
                context.Process(target=_serve, args=(rank, f"{folder}/store", theirs), daemon=True)
            )
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        yield pipes
        for pipe in pipes:
            pipe.send(None)
        for process in processes:
            process.join()


def _order(pipes: list[Connection], method: Any, work: Work, repeats: int = 0) -> list[Any]:
    for pipe in pipes:
        pipe.send((method, work, repeats))
    return [pipe.recv() for pipe in pipes]


def _slowest(call: Any, repeats: int) -> float:
    """Ranks leave a barrier at different times, which several calls in a row make up for."""
    return max(call(4 * repeats)) / 4


def _works(settings: Settings) -> Iterator[tuple[str, Work]]:
    rng = np.random.default_rng(settings.seed)

    def work(shares: tuple[int, ...], kilobytes: int, **more: Any) -> Work:
        scales = np.ones(RANKS + 1) if settings.seed is None else rng.uniform(0.7, 1.3, RANKS + 1)
        width = int(768 * scales[-1])
        rows = kilobytes * 512 / width / sum(shares) * np.array(shares) * scales[:-1]
        return Work(tuple(np.ceil(rows).astype(int).tolist()), width, **more)

    for kilobytes in (8192,) if settings.quick else (2048, 16384, 65536):
        yield UNEVEN, work((3, 2, 1), kilobytes)
        yield UNEVEN, work((1, 0, 8), kilobytes)
    yield UNEVEN, work((1, 4, 2), 16384, dim=1)
    yield BACKWARD, work((3, 2, 1), 16384, backward=True)
    yield EVEN, work((20, 20, 19), 16384)
    yield SMALL, work((3, 2, 1), 9)
    yield SMALL, work((3, 2, 1), 256)
    yield SCATTER, work((3, 2, 1), 9, scatter=True)
    yield SCATTER, work((3, 2, 1), 16384, scatter=True)
    yield SCATTER, work((1, 4, 2), 16384, dim=1, scatter=True)


def cases(settings: Settings) -> Iterator[Case]:
    if not (torch and torch.distributed.is_available()):
        return
    with _ranks() as pipes:
        for group, work in _works(settings):
            peer = partial(_order, pipes, _padded_scatter if work.scatter else _padded_gather, work)
            contest = Contest("torch", partial(_order, pipes, _ours, work), {"padded": peer}, eq)
            name = f"{', '.join(map(str, work.sizes))} x {work.width}, dim {work.dim}"
            yield Case(group, name, 2 * sum(work.sizes) * work.width, [contest], clock=_slowest)

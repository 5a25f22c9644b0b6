"""``warm_up``: small calls of the ordinary kinds, made so that their kernels are compiled ahead of time."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import click
import numpy as np

import halfcat as hc
from halfcat import dispatch
from halfcat.core.table import BFLOAT16, FLOAT16
from halfcat.errors import KernelsUnavailable

HALVES = ("float16", "bfloat16")
#: One dtype of each width. A kernel that only moves elements serves all the dtypes of its width.
WIDTHS = ("uint8", "float16", "float32", "int64")
CASTS = (
    *((half, "float32") for half in HALVES),
    *((source, half) for source in ("float32", "uint8") for half in HALVES),
    *(("float64", "float32"), ("float64", "float16"), ("uint8", "float32"), ("int32", "int64")),
)
#: The side of the sample matrices, which is long enough for each kernel's widest form.
SIDE = 128


Step = tuple[str, Callable[[], Any]]


def _layouts(library: Any, x: Any) -> None:
    hc.split(hc.cat([x, x.T, x[:, ::2], library.broadcast_to(x[:, :1], x.shape)], 1), 7, 1)
    hc.cat([x.T, x, x[:, :1]], 1)  # rows that are not whole cache lines have a transposition of their own
    hc.unstack(hc.stack([x] * 40, -1), -1)
    hc.cat([x.reshape(-1, 2), x.reshape(-1, 2)[:, :1]] * 2, 1)  # rows of a few numbers
    for channels in (2, 3, 4):
        image = hc.stack([x] * channels, -1)
        hc.unstack(image, -1)
        hc.contiguous(hc.contiguous(image.reshape(-1, channels).T).T)


def _arithmetic(x: Any) -> None:
    for function in (hc.math.add, hc.math.sub, hc.math.mul, hc.math.div):
        function(x, x)
        function(x, 0.1)
    for function in (hc.math.clamp, hc.math.eq, hc.math.lt, hc.math.gt):
        function(x, x)


def _reductions(x: Any) -> None:
    for function in (hc.math.sum, hc.math.amax, hc.math.amin, hc.math.norm, hc.math.var, hc.math.argmax):
        function(x, 1)
    hc.math.dot(x[0], x[0])


def _search(x: Any, float32: Any) -> None:
    hc.math.topk(hc.math.matmul(hc.math.normalize(x), x[0], dtype=float32), 2)
    hc.math.topk(hc.math.matmul(x, x), 2)
    hc.math.nearest(x, x[0], 1)


def _indexing(x: Any, index: Any) -> None:
    hc.math.index_add(x, 0, index[0], hc.math.index_select(x, 0, index[0]))
    hc.math.scatter_add(x, 1, index, x)
    hc.math.nonzero(x)


def _batches(library: Any, ids: Any) -> None:
    hc.pad_stack([ids, ids[:1]])
    hc.take(ids, ids[0])
    tokens = hc.Ragged(np.ones(4, np.uint16), [0, 4])
    for fields, pack in ((ids, False), (tokens, True)):
        list(hc.Loader(fields, 8, shuffle=True, pack=pack, to=library.__name__))


def _training(x: Any, index: Any) -> None:
    import torch

    table = x.clone().requires_grad_()
    table.grad = torch.sparse_coo_tensor(index[:1], x, x.shape, check_invariants=True)
    hc.sparse.coalesce(table.grad)
    with torch.random.fork_rng([]):  # an optimizer draws a seed
        for optimizer in (hc.optim.SGD, hc.optim.Adagrad, hc.optim.SparseAdam):
            optimizer([table]).step()


def _steps(library: Any) -> Iterator[Step]:
    def dtype(name: str) -> Any:
        return np.dtype(name) if library is np else getattr(library, name)

    def sample(name: str) -> Any:
        return library.ones((SIDE, SIDE), dtype=dtype(name), device="cpu")

    for name in WIDTHS:
        yield f"joins and cuts of {name}", partial(_layouts, library, sample(name))
    for source, target in CASTS:
        yield f"casts from {source} to {target}", partial(hc.cat, [sample(source)], dtype=dtype(target))
    yield "batches", partial(_batches, library, sample("int64"))
    for name in HALVES:
        yield f"{name} arithmetic", partial(_arithmetic, sample(name))
        yield f"{name} reductions", partial(_reductions, sample(name))
        yield f"{name} search", partial(_search, sample(name), dtype("float32"))
        yield f"{name} indexing", partial(_indexing, sample(name), sample("int64"))
    if library is np:
        from halfcat.ufuncs import loops

        for kind in (FLOAT16, BFLOAT16):
            yield "enable", partial(dispatch.load, partial(loops.units, kind), lambda: None, True)
    else:
        from halfcat.backends.torch import dispatcher
        from halfcat.overrides import operators

        for name in HALVES:
            yield f"{name} optimizers", partial(_training, sample(name), sample("int64"))
        if dispatcher.is_supported():
            yield "enable", partial(operators.load, True)


def warm_up(*, torch: bool = True, progress: bool = True) -> None:
    """Compile the kernels that ordinary calls need, for NumPy and, if it is installed, for torch.

    ``torch=False`` leaves torch unimported. Later processes then run on the kernels from their first call.
    So do those of other users, if this one may write to halfcat's own folder or has set ``NUMBA_CACHE_DIR``.
    A RuntimeError says what did not compile.
    """
    from rich.console import Console
    from rich.progress import Progress

    import_module("ml_dtypes")  # which gives NumPy its bfloat16
    libraries = [np, *([import_module("torch")] if torch and find_spec("torch") else [])]
    steps = [(f"{library.__name__}: {name}", step) for library in libraries for name, step in _steps(library)]
    with Progress(console=Console(stderr=True), disable=not progress) as bar, hc.options(wait=True):
        task = bar.add_task("", total=len(steps))
        for name, step in steps:
            bar.update(task, description=f"{name:<40}")
            step()
            if dispatch.failures:
                raise KernelsUnavailable(dispatch.failures[0])
            bar.advance(task)
    from halfcat.jit import cache, loader

    cache.install(loader.fetched)


@click.command("warm-up")
@click.option("--torch/--no-torch", default=True, help="Also compile for torch, if it is installed.")
def warm_up_command(torch: bool) -> None:
    """Compile the kernels that ordinary calls need, so that no later program starts without them."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the error has the same cause
            warm_up(torch=torch)
    except KernelsUnavailable as error:
        raise click.ClickException(str(error)) from error

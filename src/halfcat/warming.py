"""``warm_up``: small calls of the ordinary kinds, made so that their kernels are compiled ahead of time."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import click
import numpy as np

from halfcat import dispatch
from halfcat.cuts import split, unstack
from halfcat.errors import KernelsUnavailable
from halfcat.joins import cat, stack
from halfcat.padding import pad_stack
from halfcat.settings import options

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


def _layouts(library: Any, x: Any) -> None:
    cat([x, x.T], 1)
    split(cat([x[:, ::2], x[:, : SIDE // 2]]), 7, 1)
    cat([x, library.broadcast_to(x[:, :1], x.shape)], 1)
    unstack(stack([x] * 40, -1), -1)
    for channels in (2, 3, 4):
        image = stack([x] * channels, -1)
        unstack(image, -1)
        pixels = image.reshape(-1, channels)
        planes = cat([pixels.T, library.zeros_like(pixels).reshape(channels, -1)])[:channels]
        cat([planes.T, pixels])


def _arithmetic(math: Any, x: Any) -> None:
    for function in (math.add, math.sub, math.mul, math.div):
        function(x, x)
        function(x, 0.1)
    math.clamp(x, 0, 1)
    for function in (math.eq, math.lt, math.gt):
        function(x, x)


def _reductions(math: Any, x: Any) -> None:
    for function in (math.sum, math.amax, math.amin):
        function(x, 0)
    math.dot(x[0], x[0])


def _indexing(math: Any, x: Any, index: Any) -> None:
    math.index_add(x, 0, index[0], math.index_select(x, 0, index[0]))
    math.scatter_add(x, 1, index, x)
    math.nonzero(x)


def _steps(library: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
    def dtype(name: str) -> Any:
        return np.dtype(name) if library is np else getattr(library, name)

    def sample(name: str) -> Any:
        return library.zeros((SIDE, SIDE), dtype=dtype(name), device="cpu")

    math = import_module("halfcat.math")  # here, so that other commands start without it
    for name in WIDTHS:
        yield f"joins and cuts of {name}", partial(_layouts, library, sample(name))
    yield "padding", partial(pad_stack, [sample("int64"), sample("int64")[:1]])
    for source, target in CASTS:
        yield f"casts from {source} to {target}", partial(cat, [sample(source)], dtype=dtype(target))
    for name in HALVES:
        yield f"{name} arithmetic", partial(_arithmetic, math, sample(name))
        yield f"{name} reductions", partial(_reductions, math, sample(name))
        yield f"{name} indexing", partial(_indexing, math, sample(name), sample("int64"))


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
    with Progress(console=Console(stderr=True), disable=not progress) as bar, options(wait=True):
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

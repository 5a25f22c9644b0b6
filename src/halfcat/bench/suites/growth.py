"""``Buffer`` against ``x = cat([x, new], dim)`` in a loop, each over a whole run of appends."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any, NamedTuple

import halfcat as hc
from halfcat.bench.inputs import BACKENDS, filled, in_backend, torch
from halfcat.bench.measure import Case, Contest, Settings, Target
from halfcat.bench.suites.joins import backend_join

TARGETS = (
    Target("appends against repeated joins", 1, lambda row: row.group == "appends"),
    Target("append and attend", 1, lambda row: row.group == "append and attend"),
    Target("worst case", 0.9, combine=min),
)


class Run(NamedTuple):
    name: str
    steps: int
    shape: tuple[int, ...]
    dim: int
    window: int | None = None
    dtype: str = "float16"


def _runs(settings: Settings) -> Iterator[Run]:
    runs = (
        Run("keys", 2048, (1, 8, 1, 128), 2),
        Run("keys, short", 64, (1, 8, 1, 128), 2),
        Run("keys, batched", 256, (8, 8, 1, 128), 2),
        Run("keys, last 256", 2048, (1, 8, 1, 128), 2, 256),
        Run("logits", 128, (64, 1000), 0),
        Run("losses", 1000, (32,), 0, None, "float32"),
        Run("token IDs", 512, (4, 1), -1, None, "int64"),
    )
    draw = Random(settings.seed)
    for run in runs[1::3] if settings.quick else runs:
        if settings.seed is not None:
            shape = tuple(size if size == 1 else draw.randint(size // 2, size * 3 // 2) for size in run.shape)
            run = run._replace(steps=draw.randint(run.steps // 2, run.steps), shape=shape)
        yield run


def _as_it_is(so_far: Any) -> Any:
    return so_far


def buffered(inputs: list[Any], run: Run, use: Callable[[Any], Any] = _as_it_is) -> Any:
    buffer = hc.Buffer(run.dim, window=run.window)
    for x in inputs:
        result = use(buffer.append(x))
    return result


def repeated(join: Any, inputs: list[Any], run: Run, use: Callable[[Any], Any] = _as_it_is) -> Any:
    so_far, result = inputs[0], use(inputs[0])
    window = (*[slice(None)] * run.dim, slice(-(run.window or 0), None))
    for x in inputs[1:]:
        so_far = join([so_far, x], run.dim)
        if run.window:
            so_far = so_far[window]
        result = use(so_far)
    return result


def _attend(query: Any, cache: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(query, cache, cache)


def _case(group: str, run: Run, backends: tuple[str, ...], use: Callable[[Any], Any]) -> Case:
    arrays, contests = [filled(run.shape, run.dtype, salt) for salt in range(run.steps)], []
    for backend in backends:
        inputs = [in_backend(backend, array) for array in arrays]
        peer = partial(repeated, backend_join(backend, False), inputs, run, use)
        contests.append(Contest(backend, partial(buffered, inputs, run, use), {backend: peer}))
    return Case(group, f"{run.name}: {run.steps:,} of {run.shape}", arrays[0].nbytes * run.steps, contests)


def cases(settings: Settings) -> Iterator[Case]:
    runs = list(_runs(settings))
    for run in runs:
        yield _case("appends", run, BACKENDS, _as_it_is)
    if torch:
        run = runs[0]._replace(steps=min(runs[0].steps, 512))
        query = in_backend("torch", filled(run.shape)) / 4096
        yield _case("append and attend", run, ("torch",), partial(_attend, query))

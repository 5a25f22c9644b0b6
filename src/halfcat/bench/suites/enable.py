"""torch's own calls with ``enable()`` against the same calls without it."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any

import halfcat as hc
from halfcat.bench.inputs import filled, in_backend, torch
from halfcat.bench.measure import Call, Case, Contest, Row, Settings, Target, wall_clock
from halfcat.bench.suites.joins import backend_join, case_of, hosted
from halfcat.bench.workloads import KB, MB, Pick, workloads

#: The smallest and largest copy, and how many sizes of each kind are spread between them on a log scale.
SIZES, QUICK_SIZES = (64 * KB, 128 * MB, 3), (256 * KB, 8 * MB, 1)


def is_large(row: Row) -> bool:
    return row.group not in ("tiny", "passed on", "epoch")


TARGETS = (
    Target("joins and strided copies from 64 KB", 3, is_large),
    Target("of which joins", 3, lambda row: is_large(row) and row.group != "copies"),
    Target("of which copies", 3, lambda row: row.group == "copies"),
    Target("worst case from 64 KB", 0.9, is_large, combine=min),
    Target(
        "most µs more for a call that is tiny or passed on",
        0.5,
        lambda row: row.group in ("tiny", "passed on"),
        lambda row: 1e6 * (row.ours - min(row.peers.values())),
        max,
        at_most=True,
    ),
    Target("TensorDataset epoch, narrow rows", 10, lambda row: row.name.startswith("narrow rows")),
)


class Enabled:
    def __init__(self, call: Call) -> None:
        self.call = call

    def __call__(self) -> Any:
        with hc.options(wait=True), hc.enable():
            return self.call()


def clock(call: Call, repeats: int) -> float:
    """Turning halfcat on is not timed. torch's threads may sleep meanwhile, so each side calls first."""
    if isinstance(call, Enabled):
        with hc.enable():
            return clock(call.call, repeats)
    call()
    return wall_clock(call, repeats)


def compared(group: str, name: str, nbytes: int, call: Call) -> Case:
    return Case(
        group, name, nbytes, [Contest("torch", Enabled(call), {"off": call})], clock=clock, seconds=0.05
    )


def tensor(dtype: str, *shape: int) -> Any:
    return in_backend("torch", filled(shape, dtype))


def copies(n: int, pick: Pick) -> dict[str, Callable[[], Call]]:
    """The strided copies of real models, with results of about ``n`` bytes."""
    side, channels, heads = math.isqrt(n // 2), pick(64, 32, 48, 96), pick(12, 8, 16)
    tokens, width = max(n // (2 * heads * 64), 2), min(pick(1920, 640, 1001), math.isqrt(n))
    pixels = math.isqrt(n // (4 * channels))

    def image() -> Any:
        return tensor("uint8", n // (3 * width), width, 3).permute(2, 0, 1)

    def features() -> Any:
        return tensor("bfloat16", 2, channels, pixels, pixels)

    def states() -> Any:
        return tensor("float16", 1, heads, tokens, 64)

    last, first = torch.channels_last, torch.contiguous_format
    return {
        "transposed float16": lambda: tensor("float16", side + pick(8, 1, 30), side).T.contiguous,
        "transposed float32": lambda: tensor("float32", side, side // 2).T.contiguous,
        "image to CHW": lambda: image().contiguous,
        "image to CHW float16": lambda: partial(image().to, torch.float16, memory_format=first),
        "to channels-last": lambda: partial(features().to, memory_format=last),
        "from channels-last": lambda: features().to(memory_format=last).contiguous,
        "merged heads": lambda: partial(states().transpose(1, 2).reshape, tokens, -1),
        "transposed keys": lambda: states().transpose(2, 3).contiguous,
        "repeated heads": lambda: partial(states()[:, ::4, None].expand(-1, -1, 4, -1, -1).flatten, 1, 2),
        "every other column": lambda: tensor("float16", side, 2 * side)[:, ::2].clone,
        "a few columns": lambda: tensor("float32", n // 12, pick(8, 5, 16))[:, :3].contiguous,
        "a slice to bfloat16": lambda: tensor("float32", side, side + 40)[:, :side].bfloat16,
    }


def cheap_calls() -> Iterator[tuple[str, str, Call]]:
    row, square, mask = tensor("float16", 4), tensor("float32", 8, 8), tensor("bool", 64, 64)
    out, block = torch.empty(8, 8), tensor("float32", 32, 32)
    yield "tiny", "cat of 2", partial(torch.cat, [row, row])
    yield "tiny", "stack of 8", partial(torch.stack, [square] * 8)
    yield "tiny", "copy_", partial(out.copy_, square)
    yield "tiny", "clone", square.clone
    yield "tiny", "contiguous", block.T.contiguous
    yield "tiny", "to float16", block.half
    yield "passed on", "cat of bool", partial(torch.cat, [mask, mask])
    yield "passed on", "to int64", block.long


def epoch(loader: Any) -> list[Any]:
    torch.manual_seed(0)
    return list(loader)


def cases(settings: Settings) -> Iterator[Case]:
    if not torch:
        return
    for regime, work in workloads(settings):
        inputs, named = hosted("torch", work), case_of(regime, work, [])
        call: Call = partial(backend_join("torch", work.stack), inputs, work.dim)
        if work.dtype:
            call = partial(lambda join, dtype: join().to(dtype), call, getattr(torch, work.dtype))
        yield compared(regime, named.name, named.nbytes, call)
    draw, (smallest, largest, steps) = Random(settings.seed), QUICK_SIZES if settings.quick else SIZES

    def pick(*usual: int) -> int:
        return usual[0] if settings.seed is None else draw.choice(usual)

    for position, name in enumerate(names := list(copies(smallest, pick))):
        for step in range(steps):
            share = (step + (position / len(names) if settings.seed is None else draw.random())) / steps
            nbytes = round(smallest * (largest / smallest) ** share)
            yield compared("copies", name, nbytes, copies(nbytes, pick)[name]())
    for group, name, call in cheap_calls():
        yield compared(group, name, 0, call)
    rows = 4_000 if settings.quick else 40_000
    for name, shape, batch_size in (
        ("narrow rows", (rows, 64), 1024),
        ("wide rows", (rows // 8, 80, 100), 64),
    ):
        x = tensor("float16", *shape)
        dataset = torch.utils.data.TensorDataset(x, torch.arange(len(x)))
        loader = torch.utils.data.DataLoader(dataset, batch_size, shuffle=True)
        yield compared("epoch", f"{name}: {shape}, batches of {batch_size}", x.nbytes, partial(epoch, loader))

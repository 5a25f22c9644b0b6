"""The Triton kernels against torch on a CUDA device, grouped by regime, and the default route beside them."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, product
from random import Random
from typing import Any

import halfcat as hc
from halfcat.bench import workloads as recipes
from halfcat.bench.inputs import dtype_in, filled, in_backend, torch
from halfcat.bench.measure import Call, Case, Contest, Row, Settings, Target
from halfcat.bench.suites.joins import backend_join, case_of
from halfcat.bench.workloads import MB, Pick, Work
from halfcat.kernels.cuda.regimes import REGIMES
from halfcat.padding import pad_stack

SIZES, QUICK_SIZES = (MB // 4, 1 * MB, 4 * MB, 16 * MB, 256 * MB), (16 * MB,)
#: The fewest calls between two events. The host's time for each is hidden only if the device's is longer.
BURST = 8
DEFAULT_ROUTE = "default route"
#: The ratio from which a case counts as won, with a margin for noise.
WIN = 1.1


def _on_kernels(row: Row) -> bool:
    return row.group != DEFAULT_ROUTE


TARGETS = (
    Target("kernels, where torch is weak", 3, lambda row: _on_kernels(row) and "plain" not in row.group),
    Target(
        "plain copies' share of the copy limit, from 128 MB",
        0.85,
        lambda row: _on_kernels(row) and "plain" in row.group and row.nbytes >= 128 * MB,
        lambda row: (row.limit or 0) / row.ours,
    ),
    Target("worst case on the default route", 0.9, lambda row: not _on_kernels(row), combine=min),
)


def advice(rows: Sequence[Row]) -> str:
    """The entries for ``regimes.py``: each regime from the least size at which it, and all above, win."""
    lines = []
    for kind, table in (("join", "DEFAULT_JOINS"), ("cut", "DEFAULT_CUTS")):
        entries = []
        for regime in REGIMES:
            timed = [row for row in rows if row.group == f"{kind}, {regime}"]
            largest_loss = max((row.nbytes for row in timed if row.ratio < WIN), default=0)
            # Sizes within a factor of two are one step of SIZES, where every work has to win.
            if wins := [row.nbytes for row in timed if row.nbytes > 2 * largest_loss]:
                entries.append(f"{regime.upper().replace(' ', '_')}: {min(wins)}")
        lines.append(f"{table} = {{{', '.join(entries)}}}")
    return "\n".join(["To turn on, in kernels/cuda/regimes.py:", *lines])


def video_clips(n: int, pick: Pick) -> Work:
    frames, side = pick(8, 4, 16), min(pick(56, 28, 64), math.isqrt(n // 512))
    shape = (max(n // (8 * frames * side * side), 1), 4, frames, side, side)
    return Work("video channels", [filled(shape, salt=i) for i in range(2)], 1)


def uneven_sequences(n: int, pick: Pick) -> Work:
    count, width = pick(500, 200, 900), pick(64, 32, 128)
    rows = max(n // (count * width), 1)
    return Work(
        "uneven sequences", [filled((1 + i * 37 % (2 * rows), width), salt=i) for i in range(count)], 0
    )


def odd_features(n: int, pick: Pick) -> Work:
    widths = (pick(301, 129, 1001), 77, 255)
    return Work("odd feature widths", [filled((n // sum(widths), w), salt=w) for w in widths], 1)


#: Recipes by the regime that they fall in. Those of the second table are also undone by a cut.
JOINED = {
    "cast": (recipes.to_half, recipes.bytes_to_half, recipes.mixed_features),
    "transposed": (recipes.transposed_weight, recipes.decoded_images),
    "strided": (recipes.shared_key,),
}
JOINED_AND_CUT = {
    "narrow": (recipes.point_cloud, recipes.colour_planes, recipes.rotary_pairs, recipes.table_columns),
    "high rank": (video_clips,),
    "many": (uneven_sequences,),
    "unaligned": (odd_features,),
    "plain": (recipes.embedding_shards, recipes.recommender),
}


def l2_bytes(device: str) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size


def event_clock(call: Call, repeats: int) -> float:
    """Seconds on the device from an idle stream to the end of the last call, so host time counts."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    calls = max(repeats, BURST)
    torch.cuda.synchronize()
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 * repeats / calls


def _rotating(function: Callable[[Any], Any], sets: list[Any]) -> Call:
    """Calls ``function`` on each set in turn, and holds as many results, so that their memory rotates too."""
    turns, held = cycle(sets), deque[Any](maxlen=len(sets))

    def call() -> Any:
        held.append(function(next(turns)))
        return held[-1]

    for _ in range(len(sets) + 1):  # let torch's allocator grow before anything is timed
        call()
    return call


def _moved(tensor: Any, device: str) -> Any:
    """A copy on the device with the same strides."""
    memory = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,))
    return memory.to(device, copy=True).as_strided(tensor.shape, tensor.stride())


def _join(work: Work, sets: list[Any]) -> Contest:
    ours, theirs, dim = hc.stack if work.stack else hc.cat, backend_join("torch", work.stack), work.dim
    dtype = dtype_in("torch", work.dtype) if work.dtype else None
    peers = {"torch": lambda inputs: theirs(inputs, dim)}
    if dtype:
        blank = partial(torch.empty, theirs(sets[0], dim).shape, dtype=dtype, device=sets[0][0].device)
        peers = {
            "torch, then to": lambda inputs: theirs(inputs, dim).to(dtype),
            "torch, casting out": lambda inputs: theirs(inputs, dim, out=blank()),
        }
    return _contest(lambda inputs: ours(inputs, dim, dtype=dtype), peers, sets)


def _cut(work: Work, sets: list[Any]) -> Contest:
    dim = work.dim
    wholes = [backend_join("torch", work.stack)(inputs, dim) for inputs in sets]
    sizes = [1 if work.stack else piece.shape[dim] for piece in work.inputs]

    def with_outs() -> list[Any]:
        return [(whole, [view.new_empty(view.shape) for view in whole.split(sizes, dim)]) for whole in wholes]

    def theirs(pair: Any) -> Any:
        torch.split_with_sizes_copy(pair[0], sizes, dim, out=pair[1])
        return pair[1]

    ours = _rotating(lambda pair: hc.split(pair[0], sizes, dim, out=pair[1]), with_outs())
    return Contest("torch", ours, {"torch split_with_sizes_copy": _rotating(theirs, with_outs())})


def _pad(work: Work, sets: list[Any]) -> Contest:
    theirs = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return _contest(pad_stack, {"torch pad_sequence": theirs}, sets)


def _contest(ours: Any, peers: dict[str, Any], sets: list[Any]) -> Contest:
    return Contest(
        "torch", _rotating(ours, sets), {name: _rotating(peer, sets) for name, peer in peers.items()}
    )


def _plain_copy(work: Work, result: Any, count: int) -> Call:
    """A contiguous copy that moves as many bytes as the work has to read and write."""
    written = result if isinstance(result, tuple) else [result]
    read = (x[tuple(slice(None if step else 1) for step in x.strides)] for x in work.inputs)
    nbytes = sum(x.nbytes for x in (*read, *written)) // 2
    pairs = [[written[0].new_empty(nbytes, dtype=torch.uint8) for _ in range(2)] for _ in range(count)]
    return _rotating(lambda pair: pair[0].copy_(pair[1]), pairs)


def _input_sets(work: Work, device: str) -> list[list[Any]]:
    """Enough copies of the inputs on the device that each has left the L2 cache before its next turn."""
    first = [_moved(in_backend("torch", array), device) for array in work.inputs]
    count = math.ceil(2 * l2_bytes(device) / sum(tensor.untyped_storage().nbytes() for tensor in first))
    return [first, *([_moved(tensor, device) for tensor in first] for _ in range(count))]


def _works(settings: Settings) -> Iterator[tuple[str, Callable[[Work, list[Any]], Contest], Work]]:
    """Each work, after its group and the maker of its contest."""
    draw = Random(settings.seed)

    def pick(*usual: int) -> int:
        return usual[0] if settings.seed is None else draw.choice(usual)

    groups = [(f"join, {regime}", _join, listed) for regime, listed in (JOINED | JOINED_AND_CUT).items()]
    groups.append(("join, padded", _pad, JOINED_AND_CUT["many"]))
    groups += [(f"cut, {regime}", _cut, listed) for regime, listed in JOINED_AND_CUT.items()]
    for group, make, listed in groups:
        for recipe, nbytes in product(listed, QUICK_SIZES if settings.quick else SIZES):
            yield group, make, recipe(nbytes // 2, pick)


def cases(settings: Settings) -> Iterator[Case]:
    """Every work on the kernels, and then every work again by the default route."""
    for delegate in (False, True):
        with hc.options(delegate=delegate):  # in force while the cases are timed
            for group, make, work in _works(settings):
                sets = _input_sets(work, settings.device)
                contest = make(work, sets)
                case = case_of(DEFAULT_ROUTE if delegate else group, work, [contest])
                if delegate:
                    case.name = f"{group}: {case.name}"
                else:
                    case.limits = [_plain_copy(work, contest.ours(), len(sets))]
                case.clock = event_clock
                yield case

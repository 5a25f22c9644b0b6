"""Cases, their timing, and the targets that the timings are held against."""

import gc
import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from halfcat.bench.inputs import same_bits

Call = Callable[..., Any]
#: A sample repeats its call for about this long, which hides the clock's own cost.
SAMPLE_SECONDS = 300e-6
MIN_ROUNDS, MAX_ROUNDS = 5, 101


@dataclass(frozen=True)
class Settings:
    quick: bool = False
    seed: int | None = None  # draws fresh shapes in place of the fixed ones
    device: str = "cpu"
    groups: tuple[str, ...] = ()  # the only ones to run, if any are named

    def includes(self, group: str) -> bool:
        return not self.groups or group in self.groups


@dataclass
class Contest:
    """halfcat's call on one library's inputs, and that library's ways to do the same. The fastest counts."""

    backend: str
    ours: Call
    peers: dict[str, Call]
    agree: Callable[[Any, Any], bool] = same_bits


@dataclass
class Case:
    group: str
    name: str
    nbytes: int
    contests: list[Contest]
    #: Plain copies of as many bytes. The fastest is the copy limit.
    limits: list[Call] = field(default_factory=list)
    #: Seconds for ``repeats`` of a call, if the wall clock around a loop would not do.
    clock: Callable[[Call, int], float] | None = None
    #: For timing all of its calls. A quick run takes a quarter.
    seconds: float = 0.6


@dataclass
class Row:
    """Median seconds for one contest."""

    suite: str
    group: str
    name: str
    backend: str
    nbytes: int
    ours: float
    peers: dict[str, float]
    fastest_backend: float  # over all contests of the case
    limit: float | None

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours


@dataclass(frozen=True)
class Target:
    label: str
    goal: float | None
    select: Callable[[Row], bool] = lambda row: True
    value: Callable[[Row], float] = lambda row: row.ratio
    combine: Callable[[Iterable[float]], float] = statistics.geometric_mean
    at_most: bool = False

    def measured(self, rows: Sequence[Row]) -> float | None:
        values = [self.value(row) for row in rows if self.select(row)]
        return self.combine(values) if values else None


WORST_CASE = Target("worst case above 20 µs", 0.9, lambda row: row.ours > 20e-6, combine=min)


def wall_clock(call: Call, repeats: int) -> float:
    """Results are dropped inside the timed loop, so freeing them counts."""
    start = perf_counter()
    for _ in range(repeats):
        call()
    return perf_counter() - start


def medians(calls: Sequence[Call], seconds: float, clock: Callable[[Call, int], float]) -> list[float]:
    """Time the calls in rounds, each in a new random order, for about ``seconds`` in all."""
    once = [min(clock(call, 1), clock(call, 1)) for call in calls]
    repeats = [max(1, int(SAMPLE_SECONDS / time)) for time in once]
    a_round = sum(time * count for time, count in zip(once, repeats, strict=True))
    samples: list[list[float]] = [[] for _ in calls]
    order = random.Random(0)
    gc.disable()
    try:
        for _ in range(min(max(int(seconds / a_round), MIN_ROUNDS), MAX_ROUNDS)):
            for i in order.sample(range(len(calls)), len(calls)):
                samples[i].append(clock(calls[i], repeats[i]) / repeats[i])
    finally:
        gc.enable()
    return [statistics.median(times) for times in samples]


def measure(suite: str, case: Case, settings: Settings) -> list[Row]:
    calls = []
    for contest in case.contests:
        for name, peer in contest.peers.items():
            if not contest.agree(contest.ours(), peer()):
                raise AssertionError(f"{case.name}: halfcat's result differs from that of {name}")
        calls += [contest.ours, *contest.peers.values()]
    seconds = case.seconds / (4 if settings.quick else 1)
    times = iter(medians([*calls, *case.limits], seconds, case.clock or wall_clock))
    timed = [
        (contest.backend, next(times), {name: next(times) for name in contest.peers})
        for contest in case.contests
    ]
    fastest, limit = min(min(peers.values()) for _, _, peers in timed), min(times, default=None)
    return [
        Row(suite, case.group, case.name, backend, case.nbytes, ours, peers, fastest, limit)
        for backend, ours, peers in timed
    ]

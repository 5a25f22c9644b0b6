"""The joins, each call timed straight after a torch operation, while torch's threads still spin."""

from collections.abc import Iterator

from halfcat.bench.inputs import torch
from halfcat.bench.measure import Call, Case, Settings, Target, wall_clock
from halfcat.bench.suites import joins

TARGETS = (Target("against NumPy or torch", 1), Target("worst case", 0.9, combine=min))


def cases(settings: Settings) -> Iterator[Case]:
    if not torch:
        return
    busy = torch.zeros(1 << 17)

    def clock(call: Call, repeats: int) -> float:
        seconds = 0.0
        for _ in range(repeats):
            busy.add_(1)
            seconds += wall_clock(call, 1)
        return seconds

    for case in joins.cases(settings):
        case.clock, case.limits = clock, []
        yield case

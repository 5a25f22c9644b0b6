"""The benchmark's random calls of every function, checked against the backends, on arrays between fences."""

import numpy as np
import pytest
from support import FEW_SEEDS, fenced

import halfcat as hc
from halfcat.bench.measure import Settings
from halfcat.bench.suites import sweep
from halfcat.bench.suites.sweep.draws import Draw

#: A fenced array takes three of a process's 65,000 mappings.
MOST_INPUTS = 500


@pytest.mark.filterwarnings(*[f"ignore:{complaint}" for complaint in sweep.PEERS_COMPLAINTS])
@pytest.mark.parametrize("family", sweep.FAMILIES)
@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_drawn_calls_agree_with_the_backends_and_stay_inside_their_arrays(family, seed, monkeypatch):
    rng, array, count = np.random.default_rng(seed), Draw.array, Draw.count
    monkeypatch.setattr(Draw, "array", lambda *arguments: fenced(rng, array(*arguments)))
    monkeypatch.setattr(Draw, "count", lambda *arguments: min(count(*arguments), MOST_INPUTS))
    for number in range(sweep.FAMILIES[family][1]):
        case = sweep.case(family, number, Settings(quick=True, seed=seed))
        (contest,) = case.contests
        with hc.options(delegate=False, threads=int(rng.integers(1, 5))):
            assert all(contest.agree(contest.ours(), peer()) for peer in contest.peers.values()), case.name

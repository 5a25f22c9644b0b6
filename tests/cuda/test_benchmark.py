"""The cases of ``halfcat bench --device cuda``, at a small size and untimed."""

import pytest
import torch
from click.testing import CliRunner

import halfcat as hc
from halfcat.bench.inputs import in_backend
from halfcat.bench.measure import Row, Settings
from halfcat.bench.suites import cuda
from halfcat.cli import app
from halfcat.kernels.cuda.regimes import REGIMES


def test_each_recipe_falls_in_the_regime_that_it_is_listed_under(place, kernels_only):
    for regime, listed in (cuda.JOINED | cuda.JOINED_AND_CUT).items():
        for recipe in listed:
            work = recipe(cuda.SIZES[0] // 2, lambda usual, *others: usual)
            inputs = [place(in_backend("torch", array)) for array in work.inputs]
            dtype = work.dtype and getattr(torch, work.dtype)
            assert REGIMES[regime] in hc.explain(inputs, work.dim, dtype=dtype, stack=work.stack), work.name


def test_the_cases_agree_with_torch_and_reach_the_kernels(device, launches, monkeypatch):
    def few_sequences(n, pick):
        return cuda.uneven_sequences(n, lambda *usual: 4)

    monkeypatch.setattr(cuda, "QUICK_SIZES", (8192,))
    monkeypatch.setattr(
        cuda, "JOINED", {"cast": (cuda.recipes.to_half,), "strided": (cuda.recipes.shared_key,)}
    )
    monkeypatch.setattr(
        cuda, "JOINED_AND_CUT", {"narrow": (cuda.recipes.rotary_pairs,), "many": (few_sequences,)}
    )
    monkeypatch.setattr(cuda, "l2_bytes", lambda device: 1)
    groups = []
    for case in cuda.cases(Settings(quick=True, device=device.type)):
        (contest,) = case.contests
        launches.clear()
        ours = contest.ours()
        assert all(contest.agree(ours, peer()) for peer in contest.peers.values()), case.name
        if case.group != cuda.DEFAULT_ROUTE:
            assert (len(launches), len(case.limits)) == (1, 1)
            groups.append(case.group)
    joins = [f"join, {regime}" for regime in ("cast", "strided", "narrow", "many", "padded")]
    assert groups == [*joins, "cut, narrow", "cut, many"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--device tpu", "'cpu', 'cuda'"),
        ("joins --device cuda", "of its own"),
        ("--device cuda", "needs a GPU"),
    ],
)
def test_the_command_says_why_it_cannot_run(arguments, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(app, ["bench", *arguments.split()], env={"COLUMNS": "200"})
    assert result.exit_code == 2
    assert message in result.output


def test_the_advice_names_the_size_from_which_a_regime_always_wins():
    def row(group, megabytes, ratio):
        return Row("cuda", group, "", "torch", megabytes << 20, 1, {"torch": ratio}, ratio, None)

    timed = [(1, 3), (4, 2), (4, 0.8), (16, 2), (256, 1.5)]
    rows = [row("join, high rank", *each) for each in timed] + [
        row("cut, plain", 1, 2),
        row("cut, plain", 16, 1),
    ]
    assert cuda.advice(rows).splitlines()[1:] == [
        f"DEFAULT_JOINS = {{HIGH_RANK: {16 << 20}}}",
        "DEFAULT_CUTS = {}",
    ]

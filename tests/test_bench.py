"""The benchmark runs, reports and refuses wrong results. No test here depends on a time."""

import json
import re
from importlib import import_module
from itertools import islice

import numpy as np
import pytest
from click.testing import CliRunner
from support import run_python

from halfcat.bench.measure import Case, Contest, Settings, measure
from halfcat.cli import app


def test_the_command_prints_a_table_and_writes_its_files(tmp_path):
    report, chart = tmp_path / "report.json", tmp_path / "chart.png"
    done = CliRunner().invoke(app, ["bench", "tiny", "--quick", "--json", str(report), "--chart", str(chart)])
    assert done.exit_code == 0 and "GB/s" in done.output and "over NumPy or torch" in done.output
    assert {row["backend"] for row in json.loads(report.read_text())["rows"]} == {"numpy", "torch"}
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_the_worst_cases_are_ranked(tmp_path):
    done = CliRunner().invoke(
        app, ["bench", "growth", "--quick", "--worst", "2", "--json", str(tmp_path / "all")]
    )
    rows = [row for row in json.loads((tmp_path / "all").read_text())["rows"] if row["ours"] > 20e-6]
    lowest = sorted(min(row["peers"].values()) / row["ours"] for row in rows)[:2]
    assert [float(ratio) for ratio in re.findall(r"(\d+\.\d+)x ", done.output)] == pytest.approx(
        lowest, abs=0.06
    )


def test_one_group_can_be_run_alone(tmp_path):
    arguments = ["bench", "sweep", "--quick", "--json", str(tmp_path / "all"), "--group"]
    assert CliRunner().invoke(app, [*arguments, "Buffer"]).exit_code == 0
    assert {row["group"] for row in json.loads((tmp_path / "all").read_text())["rows"]} == {"Buffer"}
    assert "nothing" in CliRunner().invoke(app, [*arguments, "nothing"]).output


def test_it_runs_without_torch():
    printed = run_python("""
        import sys
        sys.modules["torch"] = None
        from halfcat.cli import app
        app(["bench", "tiny", "padding", "gradients", "--quick"])
    """)
    assert "vs numpy" in printed and "vs torch" not in printed and "gradients: skipped" in printed


def test_an_unknown_suite_is_named():
    done = CliRunner().invoke(app, ["bench", "nothing"])
    assert done.exit_code == 2 and "'nothing'" in done.output


def test_a_wrong_result_stops_the_run():
    contest = Contest("numpy", lambda: np.array([0.0]), {"numpy": lambda: np.array([-0.0])})
    with pytest.raises(AssertionError, match="differs"):
        measure("suite", Case("group", "name", 8, [contest]), Settings())


@pytest.mark.parametrize(
    "suite", ["joins", "cuts", "gradients", "preallocated", "padding", "growth", "math", "sparse", "optim"]
)
def test_the_suites_agree_with_their_peers_on_fresh_shapes(suite):
    drawn = import_module(f"halfcat.bench.suites.{suite}").cases(Settings(quick=True, seed=1))
    cases = list(islice(drawn, 27 if suite == "math" else 4))
    assert cases
    for contest in (contest for case in cases for contest in case.contests):
        assert all(contest.agree(contest.ours(), peer()) for peer in contest.peers.values())

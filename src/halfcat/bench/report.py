"""Shows measured rows as tables, as JSON and as a chart."""

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from halfcat.bench.inputs import BACKENDS
from halfcat.bench.measure import Row, Target
from halfcat.jit.target import cpu
from halfcat.runtime.control import thread_limit

_COLOURS = {"numpy": "#1f77b4", "torch": "#e8710a"}


def machine() -> dict[str, Any]:
    versions = {name: version(name) for name in (*BACKENDS, "numba")}
    return {"cpu": cpu()[0], "threads": thread_limit(), "python": platform.python_version(), **versions}


def _size(nbytes: int) -> str:
    if nbytes < 2**10:
        return f"{nbytes} B"
    return f"{nbytes / 2**10:.0f} KB" if nbytes < 2**20 else f"{nbytes / 2**20:.0f} MB"


def _ratio(ratio: float) -> Text:
    return Text(f"{ratio:.1f}x" if ratio >= 2 else f"{ratio:.2f}x", style="red" if ratio < 1 else "")


def rows_table(suite: str, rows: Sequence[Row]) -> Table:
    """A line for each case and backend. The ratio to the other backend is to the same work on its arrays."""
    backends = list(dict.fromkeys(row.backend for row in rows))
    limited = any(row.limit for row in rows)
    table = Table("case", title=suite, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for heading in (
        "size",
        "inputs",
        "µs",
        "GB/s",
        *(f"vs {backend}" for backend in backends),
        *["of limit"] * limited,
    ):
        table.add_column(heading, justify="right", no_wrap=True)
    best = {(row.group, row.name, row.backend): min(row.peers.values()) for row in rows}
    for before, row in zip([None, *rows], rows, strict=False):
        if before is None or before.group != row.group:
            table.add_row(Text(row.group, style="bold"))
        repeated = before is not None and (before.group, before.name) == (row.group, row.name)
        peers = [best.get((row.group, row.name, backend)) for backend in backends]
        table.add_row(
            *(("", "") if repeated else (Text(f" {row.name}"), _size(row.nbytes))),
            row.backend,
            f"{row.ours * 1e6:,.{2 if row.ours < 1e-5 else 0}f}",
            f"{row.nbytes / row.ours / 1e9:.1f}",
            *(_ratio(peer / row.ours) if peer else "" for peer in peers),
            *([f"{row.limit / row.ours:.0%}"] if row.limit else []),
        )
    return table


def ranking_table(suite: str, rows: Sequence[Row]) -> Table:
    table = Table(title=suite, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for heading in ("ratio", "µs", "inputs"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("case")
    for row in rows:
        table.add_row(
            _ratio(row.ratio), f"{row.ours * 1e6:,.0f}", row.backend, Text(f"{row.group} {row.name}")
        )
    return table


def targets_table(targets: Sequence[Target], rows: Sequence[Row]) -> Table:
    has_goals = any(target.goal is not None for target in targets)
    table = Table("summary", "measured", *["goal", ""] * has_goals, box=box.SIMPLE_HEAD)
    for target in targets:
        if (value := target.measured(rows)) is not None:
            cells = [target.label, f"{value:.2f}"]
            if target.goal is not None:
                met = value <= target.goal if target.at_most else value >= target.goal
                cells += f"{target.goal:g}", "met" if met else "[red]missed"
            table.add_row(*cells)
    return table


def write_json(path: Path, rows: Sequence[Row], settings: dict[str, Any]) -> None:
    report = {"machine": machine(), "settings": settings, "rows": [asdict(row) for row in rows]}
    path.write_text(json.dumps(report, indent=1) + "\n")


def write_chart(path: Path, rows: Sequence[Row]) -> None:
    """A dot for each case and a bar at each group's geometric mean."""
    from matplotlib.figure import Figure

    groups = list(dict.fromkeys((row.suite, row.group) for row in rows))
    figure = Figure(figsize=(8, 1.3 + 0.42 * len(groups)), dpi=110, layout="constrained")
    axes = figure.subplots()
    backends = list(dict.fromkeys(row.backend for row in rows))
    for k, backend in enumerate(backends):
        label: str | None = f"{backend} inputs"
        for i, group in enumerate(groups):
            if ratios := [
                row.ratio for row in rows if (row.suite, row.group, row.backend) == (*group, backend)
            ]:
                y, colour = i + (k - (len(backends) - 1) / 2) * 0.36, _COLOURS.get(backend, "grey")
                axes.barh(y, geometric_mean(ratios) - 1, 0.32, left=1, color=colour, alpha=0.3)
                axes.scatter(ratios, [y] * len(ratios), 12, colour, label=label)
                label = None
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(groups)), [": ".join(group) for group in groups])
    axes.invert_yaxis()
    axes.set_xlabel("times faster than the inputs' own library (dots: cases; bars: geometric means)")
    axes.set_title("{cpu}, {threads} threads".format(**machine()), loc="right", fontsize="small")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)

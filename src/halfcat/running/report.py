"""Prints where a program spent its time in joins, copies, collation and half math, and what halfcat saved."""

import os
import shutil
import sys
from collections import defaultdict
from dataclasses import dataclass

from halfcat import dispatch
from halfcat.kernels.observation import COLLATION, COPY, HALF_MATH, JOIN, NUMPY_JOIN, observer
from halfcat.running.tally import Counts, tally
from halfcat.runtime.control import pool

MOST_ROWS = 20
#: Below this share of a run, even removing the work would go unnoticed.
SMALL_SHARE = 0.03
_KINDS = {
    JOIN: "join",
    COPY: "copy",
    COLLATION: "collation",
    HALF_MATH: "half math",
    NUMPY_JOIN: "NumPy join",
}


@dataclass
class Row:
    """``seconds`` are with halfcat, and ``saved`` is None until a trial has been made."""

    calls: int = 0
    taken: int = 0
    nbytes: int = 0
    seconds: float = 0
    saved: float | None = None

    def add(self, counts: Counts) -> None:
        """A trial counts as a call that halfcat took, at the speed of the others."""
        taken, passed, trials = counts.taken, counts.passed, counts.trials
        self.calls += taken.calls + passed.calls + trials.calls
        self.taken += taken.calls + trials.calls
        self.nbytes += taken.nbytes + passed.nbytes + trials.nbytes
        self.seconds += taken.seconds + passed.seconds
        if trials.calls:
            untried = taken.typical_seconds() * trials.calls
            theirs = trials.seconds + trials.typical_seconds() * taken.calls
            self.seconds += untried
            self.saved = (self.saved or 0) + theirs - taken.seconds - untried

    def cells(self, run: float) -> list[str]:
        taken = "yes" if self.taken == self.calls else f"{self.taken:,} calls" if self.taken else "no"
        saved = f"{self.saved:z.3f}" if self.saved is not None else "?" if self.taken else ""
        numbers = f"{self.calls:,}", _size(self.nbytes), f"{self.seconds:.3f}", f"{self.seconds / run:.1%}"
        return [*numbers, taken, saved]


def _size(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 4)
    return f"{nbytes / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _table(rows: dict[tuple[str, int, str], Row], run: float, folder: str) -> list[str]:
    ranked = sorted(rows.items(), key=lambda item: -item[1].seconds - (item[1].saved or 0))
    lines = [["line", "work", "calls", "bytes", "seconds", "share", "taken", "saved"]]
    for (file, line, work), row in ranked[:MOST_ROWS]:
        lines.append([f"{file.removeprefix(folder + os.sep)}:{line}", work, *row.cells(run)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    texts = [
        "  ".join(cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i]) for i, cell in enumerate(cells))
        for cells in lines
    ]
    rest = [f"and {len(ranked) - MOST_ROWS} more lines"] if len(ranked) > MOST_ROWS else []
    return [*map(str.rstrip, texts), *rest] if rows else []


def _verdict(rows: dict[tuple[str, int, str], Row], run: float) -> list[str]:
    seconds, saved = sum(row.seconds for row in rows.values()), sum(row.saved or 0 for row in rows.values())
    in_numpy = sum(row.seconds for (_, _, work), row in rows.items() if work.startswith(_KINDS[NUMPY_JOIN]))
    lines = [f"Joins, copies, collation and half math took {seconds:.3f} s, {seconds / run:.1%} of the run."]
    if seconds + max(saved, 0) < SMALL_SHARE * run:
        verdict = "halfcat's kernels will not help" if pool.latest else "halfcat will not help"
        return [*lines, f"{verdict} this program: its time goes elsewhere."]
    if saved >= 0.01 * run:
        lines.append(f"Without halfcat they would have taken about {seconds + saved:.3f} s.")
    else:
        lines.append("halfcat saved less than 1% of the run on the calls that it could compare.")
    if in_numpy >= 0.01 * run:
        lines.append("halfcat takes NumPy's joins only where the program calls hc.cat or hc.stack.")
    return lines


def show(elapsed: float, folder: str) -> None:
    """Files are named from ``folder``, in which the program started."""
    observer.enter = 0
    rows: defaultdict[tuple[str, int, str], Row] = defaultdict(Row)
    own, workers = dict(tally.counts), tally.of_workers()
    for counted in (own, *workers):
        for (file, line, kind, _), counts in counted.items():
            rows[file, line, _KINDS[kind] + ("" if counted is own else " in workers")].add(counts)
    rows_with_calls = {place: row for place, row in rows.items() if row.calls}
    delay = sum(c.trials.seconds - c.taken.typical_seconds() * c.trials.calls for c in own.values())
    run = max(elapsed - tally.overhead - delay, 1e-6)
    if tally.folder:
        shutil.rmtree(tally.folder, ignore_errors=True)
    failures = [f"Calls may be missing, because {cause}." for cause in dispatch.failures]
    verdict = failures or _verdict(rows_with_calls, run)
    if pool.latest:
        verdict.append(
            "Large tensors had recycled memory. To see what that saves, time the program both ways."
        )
    table = _table(rows_with_calls, run, folder)
    lines = [f"\nhalfcat report: the program ran for {run:.2f} s", *table, *verdict]
    print("\n".join(lines), file=sys.stderr)

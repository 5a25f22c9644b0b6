"""Times whole jobs done the usual way, an expert's way and with halfcat, and checks that the results agree.

Each run is a new process, with its inputs in the page cache and halfcat's kernels compiled. Where there are
several expert ways, the fastest counts. The jobs are in whole_jobs/. Linux only.
"""

import compileall
import os
import random
import shutil
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import click
from processes import measure, medians
from whole_jobs import NAMES, OUTPUT, Job, Way

STEP = Path(__file__).with_name("whole_jobs") / "step.py"
GOALS = "Goals: means of 5x and 2x, no job under 1x, and none with over 1.25x the expert's memory."


class Figures(NamedTuple):
    wall: float
    cpu: float
    megabytes: float
    after_imports: float


def run(name: str, job: Job, way: Way, folder: Path, **environment: str) -> tuple[str, Figures]:
    shutil.rmtree(folder / OUTPUT, ignore_errors=True)
    os.sync()
    printed, usage = measure(way.arguments or [STEP, name, way.function.__name__, folder], **environment)
    result, seconds = printed.splitlines()[-1].rsplit(maxsplit=1)
    return job.written(folder) if job.written else result, Figures(*usage, float(seconds))


def time_job(name: str, job: Job, folder: Path, scale: float, rounds: int, warm: bool) -> dict[Way, Figures]:
    if not folder.exists():
        measure([STEP, name, "prepare", folder, scale], HALFCAT_WAIT="1")
    if warm:
        run(name, job, job.halfcat, folder, HALFCAT_WAIT="1")
    ways = [job.usual, *(way for way in job.experts if not way.needs or find_spec(way.needs)), job.halfcat]
    for way in set(job.experts) - set(ways):
        click.echo(f"{name}: an expert way is left out, as {way.needs} is not installed", err=True)
    runs = {way: [] for way in ways}
    for _ in range(rounds):
        results = {}
        # In a new order each round: a process is quicker if the one before it has just freed its memory.
        for way in random.sample(ways, len(ways)):
            results[way], figures = run(name, job, way, folder)
            runs[way].append(figures)
        for way in ways:
            if not job.agree(results[way], results[job.usual]):
                raise click.ClickException(
                    f"{name}: {way.label} gives {results[way]:.200}, not {results[job.usual]:.200}"
                )
    shutil.rmtree(folder / OUTPUT, ignore_errors=True)
    return {way: Figures(*medians(figures)) for way, figures in runs.items() if figures}


def print_row(*cells: str) -> None:
    click.echo(f"| {' | '.join(cells)} |")


def print_head(*cells: str) -> None:
    click.echo()
    print_row(*cells)
    click.echo("|---" * len(cells) + "|")


def print_ratios(heading: str, figure: str, timed: dict[Job, dict[Way, Figures]]) -> None:
    print_head(heading, "Usual way", "Expert", "halfcat", "Against usual", "Against expert")
    ratios = []
    for job, ways in timed.items():
        seconds = {way: getattr(figures, figure) for way, figures in ways.items()}
        expert = min((way for way in job.experts if way in ways), key=seconds.get)
        ratios.append([seconds[way] / seconds[job.halfcat] for way in (job.usual, expert)])
        cells = [f"{seconds[way]:.2f} s" for way in (job.usual, expert, job.halfcat)]
        print_row(job.title, *cells, *(f"{ratio:.2f}x" for ratio in ratios[-1]))
    print_row("Geometric mean", "", "", "", *(f"{geometric_mean(x):.2f}x" for x in zip(*ratios, strict=True)))


def print_ways(timed: dict[Job, dict[Way, Figures]]) -> None:
    print_head("Job", "Way", "Wall, s", "After imports, s", "CPU, s", "Peak MB")
    for job, ways in timed.items():
        for way, (wall, cpu, megabytes, after_imports) in ways.items():
            column = "usual" if way is job.usual else "halfcat" if way is job.halfcat else "expert"
            cells = [f"{seconds:.2f}" for seconds in (wall, after_imports, cpu)]
            print_row(
                job.title if way is job.usual else "", f"{column}: {way.label}", *cells, f"{megabytes:,.0f}"
            )


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--rounds", default=5, type=click.IntRange(0), help="Runs of each way. 0 only prepares.")
@click.option(
    "--scale", default=1.0, type=click.FloatRange(0, min_open=True), help="Multiplies the inputs' sizes."
)
@click.option(
    "--folder", type=click.Path(exists=True, path_type=Path), help="Keep the inputs here for the next run."
)
@click.option("--warm/--no-warm", default=True, help="First run halfcat's way once, to compile its kernels.")
def main(names: tuple[str, ...], rounds: int, warm: bool, scale: float, folder: Path | None) -> None:
    # An installed package has its bytecode. A checkout may not, and every process would then compile it.
    for source in (Path(find_spec("halfcat").origin).parent, Path(__file__).parent):
        compileall.compile_dir(source, quiet=1)
    timed = {}
    for name in names or NAMES:
        click.echo(f"{name}...", err=True)
        job = import_module(f"whole_jobs.{name}").JOB
        with tempfile.TemporaryDirectory() as scratch:
            timed[job] = time_job(
                name, job, Path(folder or scratch, f"{name}-{scale:g}"), scale, rounds, warm
            )
    if rounds:
        print_ratios("Whole process", "wall", timed)
        print_ratios("After imports", "after_imports", timed)
        print_ways(timed)
        click.echo(f"\n{GOALS}", err=True)


if __name__ == "__main__":
    main()

"""The ``bench`` command."""

from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import click

from halfcat.bench.suites import CUDA_SUITES, DEFAULT_SUITES, SUITES
from halfcat.settings import options

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(epilog=f"SUITES are any of: {', '.join(SUITES)}.")
@click.argument("suites", nargs=-1)
@click.option("--quick", is_flag=True, help="Fewer and smaller cases.")
@click.option("--seed", type=int, help="Draw fresh shapes from this seed.")
@click.option("--group", "groups", multiple=True, help="Run only this group, such as indexing in sweep.")
@click.option("--threads", type=click.IntRange(1, 256), help="For halfcat and for torch.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="cuda times Triton.")
@click.option(
    "--worst", type=click.IntRange(1), metavar="N", help="Show only the N lowest ratios above 20 µs."
)
@click.option("--json", type=_FILE, help="Write every median here.")
@click.option("--chart", type=_FILE, help="Draw the ratios here.")
def bench(
    suites: tuple[str, ...],
    quick: bool,
    seed: int | None,
    groups: tuple[str, ...],
    threads: int | None,
    device: str,
    worst: int | None,
    json: Path | None,
    chart: Path | None,
) -> None:
    """Time halfcat beside NumPy and torch, and check that the results agree. By default: joins and cuts."""
    if unknown := set(suites or ()) - set(SUITES):
        raise click.BadParameter(f"no suite is called {unknown.pop()!r}; there are {', '.join(SUITES)}")
    if device == "cuda" and suites:
        raise click.BadParameter(
            f"--device cuda has a suite of its own, and {suites[0]} runs on the CPU only"
        )
    if chart and not find_spec("matplotlib"):
        raise click.BadParameter("--chart needs matplotlib, which halfcat's 'chart' extra installs")
    for path in (json, chart):
        if path and not path.parent.is_dir():
            raise click.BadParameter(f"there is no folder {path.parent}")

    from rich.console import Console
    from rich.markup import escape

    from halfcat.bench import inputs, measure, report

    if device == "cuda" and not (inputs.torch and inputs.torch.cuda.is_available() and find_spec("triton")):
        raise click.BadParameter("--device cuda needs a GPU that torch can use, and halfcat's 'cuda' extra")
    if threads and inputs.torch:
        inputs.torch.set_num_threads(threads)
    console, settings, rows = Console(), measure.Settings(quick, seed, device, groups), []
    with options(threads=threads, wait=True):
        console.print(
            ", ".join(f"{name} {value}" for name, value in report.machine().items()), highlight=False
        )
        if device == "cuda":
            console.print(f"gpu {inputs.torch.cuda.get_device_name()}", highlight=False)
        for name in suites or (CUDA_SUITES if device == "cuda" else DEFAULT_SUITES):
            suite, measured = import_module(f"halfcat.bench.suites.{name}"), []
            chosen = (case for case in suite.cases(settings) if settings.includes(case.group))
            for count, case in enumerate(chosen, 1):
                # Drawn once and not animated: a spinner's thread would disturb the timing.
                with console.status(escape(f"{name} {count}: {case.name}"), refresh_per_second=1e-3):
                    measured += measure.measure(name, case, settings)
            if measured:
                ranked = sorted(filter(measure.WORST_CASE.select, measured), key=lambda row: row.ratio)
                console.print(
                    report.ranking_table(name, ranked[:worst]) if worst else report.rows_table(name, measured)
                )
                console.print(report.targets_table(suite.TARGETS, measured))
                if hasattr(suite, "advice"):
                    console.print(suite.advice(measured), markup=False, highlight=False, soft_wrap=True)
            elif groups:
                raise click.BadParameter(f"{name} has no case to run in the group {' or '.join(groups)}")
            else:
                console.print(f"{name}: skipped, because what it compares with is not installed")
            rows += measured
        if json:
            report.write_json(json, rows, asdict(settings))
        if chart and rows:
            report.write_chart(chart, rows)

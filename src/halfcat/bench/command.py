"""The ``bench`` command."""

from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.markup import escape

from halfcat.bench import CUDA_SUITES, DEFAULT_SUITES, SUITES
from halfcat.settings import options


def bench(
    suites: Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(SUITES)}.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer and smaller cases.")] = False,
    seed: Annotated[int | None, typer.Option(help="Draw fresh shapes from this seed.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=256, help="For halfcat and for torch.")] = None,
    device: Annotated[str, typer.Option(help="cpu, or cuda to time the Triton kernels.")] = "cpu",
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write every median here.")] = None,
    chart: Annotated[Path | None, typer.Option(dir_okay=False, help="Draw the ratios here.")] = None,
) -> None:
    """Time halfcat beside NumPy and torch, and check that the results agree. By default: joins and cuts."""
    if unknown := set(suites or ()) - set(SUITES):
        raise typer.BadParameter(f"no suite is called {unknown.pop()!r}; there are {', '.join(SUITES)}")
    if device not in ("cpu", "cuda"):
        raise typer.BadParameter(f"--device is {device!r}, but it must be cpu or cuda")
    if device == "cuda" and suites:
        raise typer.BadParameter(
            f"--device cuda has a suite of its own, and {suites[0]} runs on the CPU only"
        )
    if chart and not find_spec("matplotlib"):
        raise typer.BadParameter("--chart needs matplotlib, which halfcat's 'chart' extra installs")
    for path in (json, chart):
        if path and not path.parent.is_dir():
            raise typer.BadParameter(f"there is no folder {path.parent}")

    from halfcat.bench import inputs, measure, report

    if device == "cuda" and not (inputs.torch and inputs.torch.cuda.is_available() and find_spec("triton")):
        raise typer.BadParameter("--device cuda needs a GPU that torch can use, and halfcat's 'cuda' extra")
    if threads and inputs.torch:
        inputs.torch.set_num_threads(threads)
    console, settings, rows = Console(), measure.Settings(quick, seed, device), []
    with options(threads=threads):
        console.print(
            ", ".join(f"{name} {value}" for name, value in report.machine().items()), highlight=False
        )
        if device == "cuda":
            console.print(f"gpu {inputs.torch.cuda.get_device_name()}", highlight=False)
        for name in suites or (CUDA_SUITES if device == "cuda" else DEFAULT_SUITES):
            suite, measured = import_module(f"halfcat.bench.{name}"), []
            for count, case in enumerate(suite.cases(settings), 1):
                # Drawn once and not animated: a spinner's thread would disturb the timing.
                with console.status(escape(f"{name} {count}: {case.name}"), refresh_per_second=1e-3):
                    measured += measure.measure(name, case, settings)
            if measured:
                console.print(
                    report.rows_table(name, measured), report.targets_table(suite.TARGETS, measured)
                )
            else:
                console.print(f"{name}: skipped, because what it compares with is not installed")
            rows += measured
        if json:
            report.write_json(json, rows, asdict(settings))
        if chart and rows:
            report.write_chart(chart, rows)

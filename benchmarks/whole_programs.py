"""Times the programs in programs/ under ``python`` and under ``halfcat run``, and compares their outputs.

python benchmarks/whole_programs.py [--rounds N] [NAME]...
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click

PROGRAMS = {path.stem: path for path in sorted(Path(__file__).with_name("programs").glob("*_*.py"))}
COMMANDS = {"python": [sys.executable], "halfcat run": [sys.executable, "-m", "halfcat", "run"]}


def measure(command: list[str], **environment: str) -> tuple[str, list[float]]:
    """The outputs' digest; and seconds in all, after the imports and of CPU time, and peak megabytes."""
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        printed = process.stdout.read()
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise click.ClickException(f"{' '.join(command)} failed")
    digest, working = printed.split()
    whole, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return digest, [whole, float(working), cpu, usage.ru_maxrss / 1024]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(PROGRAMS)))
@click.option("--rounds", default=3, type=click.IntRange(0))
@click.option("--warm/--no-warm", default=True, help="First run each once, to compile its kernels.")
def main(names: tuple[str, ...], rounds: int, warm: bool) -> None:
    print(
        "| Program | Whole process, s | Ratio | After imports, s | Ratio | CPU, s | Peak MB |\n"
        + "|---" * 7
        + "|"
    )
    for name in names or PROGRAMS:
        if warm:
            measure([*COMMANDS["halfcat run"], str(PROGRAMS[name])], HALFCAT_WAIT="1")
        runs = [
            measure([*command, str(PROGRAMS[name])]) for _ in range(rounds) for command in COMMANDS.values()
        ]
        if len({digest for digest, _ in runs}) > 1:
            raise click.ClickException(f"the outputs of {name} differ")
        if runs:
            off, on = (
                [*map(statistics.median, zip(*(f for _, f in runs[i::2]), strict=True))] for i in (0, 1)
            )
            times = " | ".join(f"{off[i]:.2f} to {on[i]:.2f} | {off[i] / on[i]:.2f}" for i in (0, 1))
            print(
                f"| {name} | {times} | {off[2]:.1f} to {on[2]:.1f} | {off[3]:.0f} to {on[3]:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

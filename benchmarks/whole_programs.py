"""Times the programs in programs/ under ``python`` and under ``halfcat run``, and compares their outputs.

python benchmarks/whole_programs.py [--rounds N] [NAME]...
"""

from pathlib import Path

import click
from processes import measure, medians

PROGRAMS = {path.stem: path for path in sorted(Path(__file__).with_name("programs").glob("*_*.py"))}
COMMANDS = {"python": [], "halfcat run": ["-m", "halfcat", "run"]}


def run(command: list[str], **environment: str) -> tuple[str, list[float]]:
    """The outputs' digest; and seconds in all, after the imports and of CPU time, and peak megabytes."""
    printed, (whole, cpu, megabytes) = measure(command, **environment)
    digest, working = printed.split()
    return digest, [whole, float(working), cpu, megabytes]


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
            run([*COMMANDS["halfcat run"], str(PROGRAMS[name])], HALFCAT_WAIT="1")
        runs = [run([*command, str(PROGRAMS[name])]) for _ in range(rounds) for command in COMMANDS.values()]
        if len({digest for digest, _ in runs}) > 1:
            raise click.ClickException(f"the outputs of {name} differ")
        if runs:
            off, on = (medians(figures for _, figures in runs[i::2]) for i in (0, 1))
            times = " | ".join(f"{off[i]:.2f} to {on[i]:.2f} | {off[i] / on[i]:.2f}" for i in (0, 1))
            print(
                f"| {name} | {times} | {off[2]:.1f} to {on[2]:.1f} | {off[3]:.0f} to {on[3]:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

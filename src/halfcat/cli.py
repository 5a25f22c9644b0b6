"""The ``halfcat`` command."""

import typer

from halfcat.bench.command import bench
from halfcat.files.commands import cat, split

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (cat, split, bench):
    app.command()(command)


@app.callback()
def main() -> None:
    """Fast joins and cuts of arrays, half precision first."""

"""The ``halfcat`` command."""

import typer

from halfcat.bench.command import bench

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(bench)


@app.callback()
def main() -> None:
    """Fast joins and cuts of arrays, half precision first."""

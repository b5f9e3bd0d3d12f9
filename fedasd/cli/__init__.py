"""The command line. Each command imports its dependencies lazily, so that `--help` is fast."""

import atexit
import gc
import io
import os
import sys

import typer

from fedasd.cli import centre, coordinator, studies
from fedasd.errors import FedasdError, escape_control_characters

app = typer.Typer(
    help="Federated learning for autism research.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(studies.app)
app.add_typer(coordinator.coordinator, name="coordinator")
app.add_typer(centre.centre, name="centre")


def main() -> None:
    """Run the command line, and report a `FedasdError` or `OSError` in one line."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # avoids starting idle BLAS threads
    # Imports create about a million long-lived objects. Scanning them in every garbage collection
    # and at exit takes 10% of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the encoding may not cover every name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except FedasdError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        remedy = "Check the path, its permissions and the disk."
        sys.exit(escape_control_characters(f"Error: {prefix}{error.strerror or error}. {remedy}"))

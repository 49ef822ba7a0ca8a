"""Entry points: the `sparkdl-criteria` command, and `run` for the scripts in jobs/."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import commands, session
from sparkdl_criteria.apps.data import spark_errors
from sparkdl_criteria.spark.attempts import GaveUp
from sparkdl_criteria.spark.cluster.tasks import SPARK_ERRORS


def main() -> None:
    """The entry point of the installed command."""
    app = _new_app()
    app.callback()(_overview)
    for command in commands.ALL:
        app.command()(command)
    _run(app, sys.argv[1:] or ["--help"], session.default_conf(), "sparkdl-criteria")


def run(command: Callable[..., None], conf: Path) -> None:
    """Run one command with the settings in the folder `conf`."""
    app = _new_app()
    app.command()(command)
    _run(app, sys.argv[1:], conf, Path(sys.argv[0]).name)


def _new_app() -> typer.Typer:
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
    return typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, context_settings=settings
    )


def _show_version(asked: bool) -> None:
    if asked:
        print(f"sparkdl-criteria {sdc.__version__}")
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train and score sequence, segmentation and language models and recommenders on Spark.

    To see it work, with no data of your own: sparkdl-criteria train-tagger --out demo
    """


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Print each distinct UserWarning once, as a plain line. A second pass over the rows would repeat it."""
    printed: set[str] = set()
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *details: Any) -> None:
        if category is not UserWarning:
            usual(message, category, *details)
        elif (line := str(message)) not in printed:
            printed.add(line)
            print("Warning:", line, flush=True)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _run(app: typer.Typer, arguments: list[str], conf: session.ConfFolder, name: str) -> None:
    """Run `app` and exit. Bad input gives one line of error and status 1, a bad command line status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for api in ("DataFrame", "SQL"):  # PySpark logs each failed query with its stack trace, caught or not.
        logging.getLogger(f"{api}QueryContextLogger").disabled = True
    try:
        with _plain_warnings():
            sys.exit(app(arguments, name, obj=conf, standalone_mode=False))
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", name)
        message, status = f"{getattr(error, 'format_message', error.__str__)().rstrip('.')}; see {command} --help", 2
    except (ValueError, TypeError, OSError, FloatingPointError, MemoryError, ModuleNotFoundError, GaveUp) as error:
        message, status = str(error), 1
    except SPARK_ERRORS as error:
        message, status = f"Spark failed: {spark_errors.summary(error)}", 1
    print("error:", *message.split(), file=sys.stderr)
    sys.exit(status)

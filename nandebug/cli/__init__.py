"""The `nandebug` command. Each subcommand imports what it needs when it runs, so `--help` loads no NumPy."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import click

from nandebug.cli import commands
from nandebug.errors import GraphFileError, UnsupportedPythonError

BAD_USAGE = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(path.stem for path in Path(commands.__path__[0]).glob("[a-z]*.py"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        known = cmd_name in self.list_commands(ctx)
        return getattr(import_module(f"{commands.__name__}.{cmd_name}"), cmd_name) if known else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nandebug", prog_name="nandebug")
def cli() -> None:
    """Find the operation that made your NaN: which op, on which line, why, and what to change."""


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Collecting cycles during the imports, and again at exit, is a tenth of a short command's time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def main() -> NoReturn:
    try:
        # `run` must leave the interpreter as the program expects it.
        with nullcontext() if "run" in sys.argv[1:3] else _collecting_seldom():
            status = cli.main(prog_name="nandebug", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = BAD_USAGE
    except click.ClickException as error:
        status = _refuse(error.format_message())
    except (GraphFileError, UnsupportedPythonError) as error:
        status = _refuse(str(error))
    except OSError as error:
        status = _refuse(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error))
    except click.Abort:
        status = 130
    sys.exit(status)


def _refuse(message: str) -> int:
    line = " ".join(message.split())
    click.echo(f"nandebug: {''.join(c if c.isprintable() else ascii(c)[1:-1] for c in line)}", err=True)
    return BAD_USAGE

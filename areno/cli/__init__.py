"""The `areno` command line.

Each command is the function `NAME` in `areno/cli/NAME.py`. It imports torch and its kin inside its body, so that
`areno --help` answers at once.
"""

import sys
from importlib import import_module
from typing import Annotated

import typer

from areno.errors import InputError, is_full_disk
from areno.notices import printable_output, showing_notices, tell
from areno.version import __version__

# In the order that `areno --help` shows them.
COMMANDS = [
    "init",
    "check",
    "inspect",
    "train",
    "sweep",
    "report",
    "eval",
    "chat",
    "export",
    "recipes",
    "doctor",
]

# Plain help, because importing rich's renderer takes as long as everything else together.
app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"areno {__version__}")
        raise typer.Exit


@app.callback()
def _areno(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Fine-tune a language model on your own machine."""


for _name in COMMANDS:
    app.command(_name)(getattr(import_module(f"areno.cli.{_name}"), _name))


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit: 0 when done, 2 when the user's input is wrong, 1 for anything else."""
    try:
        with showing_notices(), printable_output():
            app(arguments, prog_name="areno")
    except InputError as error:
        tell(f"error: {error}")
        sys.exit(2)
    except Exception as error:
        if not is_full_disk(error):
            raise
        tell(f"error: cannot write: {error}. Make room, and give the command again")
        sys.exit(1)

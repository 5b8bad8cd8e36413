"""The `fewlabel` command."""

import sys
from collections.abc import Sequence
from typing import Annotated

from typer import Exit, Option, Typer

import fewlabel
from fewlabel.cli import applying, comparing, learning
from fewlabel.cli.options import repeat_list_options
from fewlabel.errors import FewlabelError, InputError
from fewlabel.progress import say

app = Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(learning.demo)
app.command()(learning.fit)
app.command()(learning.pretrain)
app.command()(comparing.evaluate)
app.command()(comparing.ablate)
app.command()(applying.predict)
app.command()(applying.embed)


def _show_version(asked: bool) -> None:
    if asked:
        print(fewlabel.__version__)
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Turn a folder of images and a few labels into a classifier, with MSN and NNCLR."""


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        words = sys.argv[1:] if arguments is None else arguments
        app(repeat_list_options(words), prog_name="fewlabel")
    except (FewlabelError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError | PermissionError) else 1)

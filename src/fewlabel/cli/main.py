"""The `fewlabel` command."""

import atexit
import gc
import io
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

from typer import Exit, Option, Typer

import fewlabel
from fewlabel.cli.commands import add_commands
from fewlabel.cli.parsing import repeat_list_options
from fewlabel.errors import FewlabelError, InputError
from fewlabel.runtime.launch import launch
from fewlabel.runtime.progress import say
from fewlabel.runtime.signals import raising_on_signals

_INTERRUPTED = 130  # the status that Typer turns a KeyboardInterrupt into

app = Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
add_commands(app)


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
    atexit.register(gc.freeze)  # or Python spends up to seconds at the end on tidying its modules
    if isinstance(sys.stdout, io.TextIOWrapper):  # a code page lacks most of the world's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    # Decoders remark on odd files without naming them. Those that cannot be read are reported.
    warnings.filterwarnings("ignore", module="PIL|openpyxl")
    for name in ("tifffile", "imagecodecs", "PIL"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        words = sys.argv[1:] if arguments is None else arguments
        with raising_on_signals():
            app(repeat_list_options(words), prog_name="fewlabel")
    except (FewlabelError, OSError) as error:
        shared_by = getattr(error, "shared_by", None)  # the rank that told the others of it
        rank = launch().rank if shared_by is None else shared_by
        if shared_by is None or not launch().rank:
            say(f"Error in process {rank}: {error}" if launch().size > 1 else f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError | PermissionError) else 1)
    except SystemExit as ending:
        if ending.code != _INTERRUPTED:
            raise
        if not launch().rank:
            say("Stopped. Run the same command again to go on.")
        sys.exit(1)

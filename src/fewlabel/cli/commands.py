"""A Typer command for each public function: parse, call the library, print."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from inspect import Parameter, Signature
from typing import Any

from typer import Typer

from fewlabel.api.functions import COMMANDS, Command
from fewlabel.cli.parsing import parameters, python_values, switch
from fewlabel.errors import InputError
from fewlabel.runtime.launch import launch

_JSON = switch("json", "Print one JSON object on standard output.")
_DRY_RUN = switch("dry_run", "Print the recipe and its cost, and stop.")


def add_commands(app: Typer) -> None:
    for name, command in COMMANDS.items():
        if name == "pretrain":
            # --dry-run stands for another function, which needs no --out.
            own = [
                each.replace(default=None) if each.name == "out" else each
                for each in parameters(command.options)
            ]
            _add(app, command, [*own, _DRY_RUN], _pretrain)
        elif name != "dry_run":
            _add(app, command, parameters(command.options), _run)


def _add(
    app: Typer, command: Command, own: list[Parameter], run: Callable[[Command, Any], None]
) -> None:
    def callback(**parsed: Any) -> None:
        run(command, parsed)

    vars(callback)["__signature__"] = Signature([*own, _JSON])
    callback.__annotations__ = {each.name: each.annotation for each in (*own, _JSON)}
    about = command.options.__doc__
    app.command(command.name, help=about, short_help=about)(callback)


def _run(command: Command, parsed: dict[str, Any]) -> None:
    """Words go to standard output, unless JSON takes their place."""
    options, result = command.execute(**python_values(command.options, parsed))
    if launch().rank:
        return
    text = "\n".join(command.module.summary(result, options))
    text = text.encode(errors="replace").decode()  # file names may not be Unicode
    print(text, file=sys.stderr if parsed["json"] else sys.stdout)
    if parsed["json"]:
        own_fields = getattr(command.module, "json_fields", None)
        print(json.dumps(own_fields(result, options) if own_fields else asdict(result)))


def _pretrain(command: Command, parsed: dict[str, Any]) -> None:
    if not (parsed["out"] or parsed["dry_run"]):
        raise InputError("pretrain needs a folder for the run. Add --out RUN, or --dry-run.")
    _run(COMMANDS["dry_run"] if parsed["dry_run"] else command, parsed)

"""The command line's arguments and flags, made from a command's declared options."""

import re
from collections.abc import Mapping, Sequence
from inspect import Parameter, get_annotations, signature
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from fewlabel.api.functions import COMMANDS
from fewlabel.options.declaration import Declaration, Options, flag, given_and_read

# What a further value of each list option looks like; any other word is the next argument.
_LIST_VALUES = {
    flag(name): declaration.several
    for command in COMMANDS.values()
    for name, declaration in command.options.declarations().items()
    if declaration.several
}


def parameters(kind: type[Options]) -> list[Parameter]:
    """What Typer is to parse: the positional options, the command's own, then the shared ones."""
    python, declarations = signature(kind).parameters, kind.declarations()
    positional = [name for name, each in python.items() if each.kind != Parameter.KEYWORD_ONLY]
    own_first = [name for base in kind.__mro__ for name in get_annotations(base) if name in python]
    names = dict.fromkeys([*positional, *own_first])
    return [_parameter(python[name], declarations[name]) for name in names]


def switch(name: str, help: str, *, spelt: str = "") -> Parameter:
    annotation = Annotated[bool, Option(spelt or flag(name), help=help)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=False, annotation=annotation)


def python_values(kind: type[Options], parsed: Mapping[str, Any]) -> dict[str, Any]:
    """What Typer parsed, as the keywords of the Python function."""
    python, values = signature(kind).parameters, {}
    for name, declaration in kind.declarations().items():
        values[name] = declaration.parse(parsed[name]) if declaration.parse else parsed[name]
        if python[name].default is True:  # its flag is --no-NAME
            values[name] = not parsed[name]
    return values


def _parameter(python: Parameter, declaration: Declaration) -> Parameter:
    name, metavar, help = python.name, declaration.metavar, declaration.help
    if not metavar:
        return switch(name, help, spelt=flag(f"no_{name}" if python.default else name))
    word: Any = str if declaration.parse else _word_type(python.annotation)
    if declaration.argument:
        details = Argument(metavar=metavar, help=help)
    else:
        details = Option(flag(name), metavar=metavar, help=help)
    is_listed = declaration.several and isinstance(python.default, str)
    default = [python.default] if is_listed else python.default
    return Parameter(
        name,
        Parameter.KEYWORD_ONLY,
        default=Parameter.empty if declaration.required else default,
        annotation=Annotated[list[word] if declaration.several else word, details],
    )


def _word_type(annotation: Any) -> type:
    """The kind of value that an option holds, or that it holds a list of."""
    given, read = given_and_read(annotation)
    if Path in (read, *get_args(read)):
        return Path
    kinds = get_args(given) or (given,)
    return next((kind for kind in (str, float, int) if kind in kinds), str)


def repeat_list_options(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--shots 1 2` as `--shots 1 --shots 2`, the only form that Typer reads."""
    rewritten: list[str] = []
    for word in arguments:
        name, equals, value = word.partition("=")
        if equals and name in _LIST_VALUES:
            rewritten += [name, value]
            continue
        option = rewritten[-2] if len(rewritten) > 1 else ""
        if option in _LIST_VALUES and re.fullmatch(_LIST_VALUES[option], word, re.DOTALL):
            rewritten.append(option)
        rewritten.append(word)
    return rewritten

"""Making a public function from a command's options. Its work is `run` in commands/NAME.py."""

import errno
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, wraps
from importlib import import_module
from inspect import signature
from types import ModuleType
from typing import Any, Concatenate, ParamSpec, TypeVar

from fewlabel.api.modules import as_folders
from fewlabel.errors import FewlabelError, is_out_of_memory
from fewlabel.options.declaration import Options, public_signature
from fewlabel.runtime.launch import launch
from fewlabel.runtime.system import collector_paused

Arguments = ParamSpec("Arguments")
Owner = TypeVar("Owner")
Parsed = TypeVar("Parsed", bound=Options)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Command:
    name: str
    options: Any  # a subclass of Options
    distributed: bool  # whether a launcher's processes share its work

    @cached_property
    def module(self) -> ModuleType:
        """Imported only when needed, since PyTorch takes seconds."""
        with collector_paused():
            return import_module(f"fewlabel.commands.{self.name}")

    def execute(self, *arguments: Any, **keywords: Any) -> tuple[Options, Any]:
        """The checked options, and the command's result."""

        def describe() -> str:
            words = [*map(str, arguments), *(f"{k}={v}" for k, v in sorted(keywords.items()))]
            return f"{self.name}({', '.join(words)})"

        given = signature(self.options).bind(*arguments, **keywords).arguments
        with ExitStack() as stack:
            for name in given.keys() & {"init", "model", "run"}:
                folders = as_folders(given[name], image_size=given.get("image_size"))
                given[name] = stack.enter_context(folders)
            return self._execute(given, describe)

    def _execute(self, given: dict[str, Any], describe: Callable[[], str]) -> tuple[Options, Any]:
        if launch().size == 1 or not self.distributed:
            options = self.options(**given)
            return options, self._run(options)
        from fewlabel.runtime.distributed import run_together
        from fewlabel.runtime.process_group import current_group

        def run() -> Any:
            nonlocal options
            options = self.options(**given)
            current_group().gather(None)  # all have looked at the outputs before one is written
            return self._run(options)

        result = run_together(run, describe())
        return options, result

    def _run(self, options: Options) -> Any:
        try:
            return self.module.run(options)
        except (OSError, RuntimeError, MemoryError) as error:
            if message := _shortage(error):
                raise FewlabelError(message) from error
            raise


COMMANDS: dict[str, Command] = {}


def public(
    name: str,
    options: Callable[Arguments, Options],
    result: type[Result],
    *,
    distributed: bool = True,
) -> Callable[Arguments, Result]:
    """The function `fewlabel.NAME`, with the parameters of `options`. It is a command too."""
    command = COMMANDS[name] = Command(name, options, distributed)

    def function(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return command.execute(*arguments, **keywords)[1]

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "fewlabel", options.__doc__
    vars(function)["__signature__"] = public_signature(options).replace(return_annotation=result)
    return function


def taking(
    options: Callable[Arguments, Parsed],
) -> Callable[[Callable[[Owner, Parsed], Result]], Callable[Concatenate[Owner, Arguments], Result]]:
    """Let callers pass the fields of `options` to a method, which receives them as one object."""

    def decorate(method: Callable[[Owner, Parsed], Result]) -> Any:
        @wraps(method)
        def call(self: Owner, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            return method(self, options(*arguments, **keywords))

        parameters = [
            signature(method).parameters["self"],
            *public_signature(options).parameters.values(),
        ]
        vars(call)["__signature__"] = signature(method).replace(parameters=parameters)
        return call

    return decorate


def _shortage(error: BaseException) -> str | None:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"A file cannot be written: {error.strerror}. What was saved before is whole. Make "
            "room for --out and the cache (`fewlabel cache`), and run the same command again."
        )
    if is_out_of_memory(error):
        return "Out of memory. Use a smaller --image-size or model, or another --device."
    return None

"""What every public function does around its work."""

import errno
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from fewlabel.errors import FewlabelError, is_out_of_memory
from fewlabel.runtime.launch import launch

Options = ParamSpec("Options")
Result = TypeVar("Result")


def command(function: Callable[Options, Result]) -> Callable[Options, Result]:
    """Share the work among a launcher's processes, and explain a machine that is too small."""

    @wraps(function)
    def run(*arguments: Options.args, **options: Options.kwargs) -> Result:
        def explained() -> Result:
            try:
                return function(*arguments, **options)
            except (OSError, RuntimeError, MemoryError) as error:
                if message := _shortage(error):
                    raise FewlabelError(message) from error
                raise

        if launch().size == 1:
            return explained()
        from fewlabel.runtime.crew import led

        words = [*map(str, arguments), *(f"{k}={v}" for k, v in sorted(options.items()))]
        return led(explained, f"{function.__name__}({', '.join(words)})")

    return run


def _shortage(error: BaseException) -> str | None:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"A file cannot be written: {error.strerror}. What was saved before is whole. Make "
            "room for --out and the cache (`fewlabel cache`), and run the same command again."
        )
    if is_out_of_memory(error):
        return "Out of memory. Use a smaller --image-size or model, or another --device."
    return None

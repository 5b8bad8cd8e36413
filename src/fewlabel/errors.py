"""The failures that fewlabel explains to its user."""

from collections.abc import Iterable
from importlib.util import find_spec


class FewlabelError(Exception):
    """A failure whose message names its cause and its remedy."""


class InputError(FewlabelError, ValueError):
    """The files or options given are wrong. The command line exits with status 2."""


class TrainingError(FewlabelError):
    """Training cannot go on. The command line exits with status 1."""


class Diverged(TrainingError):
    """The loss or the weights are not finite."""


class Collapsed(TrainingError):
    """The network no longer tells images apart."""


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an error class for it. The phrases are CUDA's and MPS's, then the CPU's."""
    phrases = ("out of memory", "DefaultCPUAllocator", "Cannot allocate memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def some_of(names: Iterable[object], *, limit: int = 5) -> str:
    """List the first few names for a message, and count the rest."""
    every = [repr(str(name)) for name in names]
    rest = f" and {len(every) - limit:,} more" if len(every) > limit else ""
    return ", ".join(every[:limit]) + rest


def counted(count: int, noun: str) -> str:
    """The count with its noun, as in "1 image" and "2,000 images"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for use inside one of our messages."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def require_extra(*modules: str, extra: str, purpose: str) -> None:
    if missing := " ".join(name.replace("_", "-") for name in modules if not find_spec(name)):
        raise InputError(f"{purpose} needs fewlabel's extra [{extra}]. Run: pip install {missing}")

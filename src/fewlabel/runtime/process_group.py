"""The processes that run one command. All run the same code, and agree through this module.

Whatever could differ between them (a clock, a signal, a file) must be agreed by `gather`,
`from_first` or `on_first` before it decides which exchange comes next.
"""

import hashlib
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from fewlabel.errors import FewlabelError, InputError, TrainingError, first_line
from fewlabel.runtime.context import set_temporarily
from fewlabel.runtime.signals import deferring_signals

Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")


@dataclass(frozen=True)
class _Failure:
    error: BaseException


@dataclass(eq=False)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    tensors: "dist.ProcessGroup | None" = None  # NCCL for GPUs, and otherwise Gloo
    objects: "dist.ProcessGroup | None" = None  # Gloo
    gpu_count: int = 0  # different GPUs among the processes
    broken: bool = field(default=False, init=False)  # whether others may be stuck in an exchange

    def shares(self, count: int, turns: int = 1) -> list[slice]:
        """This process's rows in each turn. The turns, and their shares, follow each other."""
        pieces = turns * self.size
        return [
            slice(count * piece // pieces, count * (piece + 1) // pieces)
            for piece in range(self.rank, pieces, self.size)
        ]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its sum over the processes. Call it inside `exchanging`.

        With zeros in the others' rows, this also gathers shares of uneven size, exactly.
        """
        if self.size > 1:
            with explaining_lost_contact():
                dist.all_reduce(tensor, group=self.tensors)
        return tensor

    def average(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            each = list(tensors)
            flat = self.all_reduce(torch.cat([tensor.flatten() for tensor in each])).div_(self.size)
            means = flat.split([tensor.numel() for tensor in each])
            torch._foreach_copy_(each, [m.view_as(t) for m, t in zip(means, each, strict=True)])

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """Mark a block of collectives. If it fails, the others cannot be told, so none follow."""
        if self.broken:
            raise TrainingError("An earlier failure has parted the processes. Start them again.")
        self.broken = self.size > 1
        yield
        self.broken = False

    def gather(self, value: Value) -> list[Value]:
        """Each process's `value`, by rank. If one has failed instead, all raise its error."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with deferring_signals() as signals, self.exchanging(), explaining_lost_contact():
            dist.all_gather_object(values, value, self.objects)
        for rank, each in enumerate(values):
            if isinstance(each, _Failure):
                vars(each.error)["shared_by"] = rank
                raise each.error
        for number in signals:
            signal.raise_signal(number)
        return values

    def from_first(self, value: Value) -> Value:
        """The first process's `value`."""
        return cast(Value, self.gather(None if self.rank else value)[0])

    def share_failure(self, error: BaseException) -> None:
        """Have the others raise `error` from their next `gather`, unless that is too late."""
        if self.broken or hasattr(error, "shared_by"):
            return
        known = isinstance(error, FewlabelError | OSError | KeyboardInterrupt)
        try:
            self.gather(_Failure(error if known else FewlabelError(f"Process {self.rank} failed.")))
        except (FewlabelError, OSError, KeyboardInterrupt) as shared:
            vars(error)["shared_by"] = getattr(shared, "shared_by", None)


SINGLE_PROCESS = ProcessGroup()
_current = ContextVar("process_group", default=SINGLE_PROCESS)


def current_group() -> ProcessGroup:
    """The processes of the command under way. Outside a command, each process is alone."""
    return _current.get()


def using_group(processes: ProcessGroup) -> AbstractContextManager[None]:
    return set_temporarily(_current, processes)


def on_first(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Run `function` on the first process alone, as writing a file needs. All get its result."""

    @wraps(function)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Value:
        processes = current_group()
        with using_group(SINGLE_PROCESS):
            result = None if processes.rank else function(*arguments, **options)
        return cast(Value, processes.from_first(result))

    return run


def require_alike(value: object, what: str) -> None:
    """Refuse something that each process has read for itself, if they have read it differently."""
    processes = current_group()
    if processes.size == 1:
        return
    digests = processes.gather(hashlib.sha256(ascii(value).encode()).digest())
    if odd := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise InputError(
            f"Process {odd[0]} and the first disagree about {what}. Put the same files at the "
            "same paths on every machine."
        )


@contextmanager
def explaining_lost_contact() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = first_line(error).rpartition("] ")[2].partition(". ")[0].lstrip(": ")
        raise TrainingError(
            f"Lost contact with another process ({cause[:200]}). See its output for the cause; "
            "the same command resumes the run."
        ) from error

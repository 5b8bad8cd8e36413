"""The processes that compute something together, and the tensors that they exchange."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from fewlabel.errors import TrainingError, first_line


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    group: "dist.ProcessGroup | None" = None

    def shares(self, count: int, turns: int = 1) -> list[slice]:
        """This process's rows in each turn. The turns, and their shares, follow each other."""
        pieces = turns * self.size
        return [
            slice(count * piece // pieces, count * (piece + 1) // pieces)
            for piece in range(self.rank, pieces, self.size)
        ]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its sum over the processes.

        With zeros in the others' rows, this also gathers shares of uneven size, exactly.
        """
        if self.size > 1:
            with explaining_lost_contact():
                dist.all_reduce(tensor, group=self.group)
        return tensor

    def average(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            each = list(tensors)
            flat = self.all_reduce(torch.cat([tensor.flatten() for tensor in each])).div_(self.size)
            means = flat.split([tensor.numel() for tensor in each])
            torch._foreach_copy_(each, [m.view_as(t) for m, t in zip(means, each, strict=True)])


SINGLE_PROCESS = ProcessGroup()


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

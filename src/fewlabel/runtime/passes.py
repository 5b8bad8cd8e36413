"""An encoder's pass over a batch, split between processes and into turns that fit the memory.

Only the encoder is split. Its features are gathered, and every process computes the heads and
the loss on the whole batch, so no method needs to know. The loss's gradient then goes back through
each part, which is computed again if there were several turns (gradient caching: Gao et al. 2021,
arXiv 2101.06983).
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fewlabel.runtime.batch_norm import batch_norms, keeping_running_statistics, synchronised
from fewlabel.runtime.process_group import SINGLE_PROCESS, ProcessGroup

Compute = Callable[[slice], Tensor]  # from n of the batch's images to their outputs [V, n, ...]


def split(
    count: int, processes: ProcessGroup, micro_batch: int | None
) -> tuple[ProcessGroup, list[slice]]:
    """Who shares `count` images, and this process's part in each turn. No part is empty."""
    processes = processes if count >= processes.size else SINGLE_PROCESS
    turns = math.ceil(count / processes.size / (micro_batch or count))
    return processes, processes.shares(count, min(turns, count // processes.size))


@dataclass(frozen=True)
class _Pass:
    gathered: Tensor  # [V, B, ...], where the loss's gradient stops
    processes: ProcessGroup
    parts: list[slice]
    again: Compute
    kept: Tensor | None  # the only part's output, with its graph


class Passes:
    """The passes of one step through the encoders of `network`."""

    def __init__(
        self,
        network: nn.Module,
        processes: ProcessGroup,
        *,
        micro_batch: int | None,
        autocast: Callable[[], AbstractContextManager[object]],
        recomputes: bool = False,  # whether the network checkpoints its activations
    ) -> None:
        self.processes, self._micro_batch, self._autocast = processes, micro_batch, autocast
        self._repeats = recomputes or micro_batch is not None
        self._norms = batch_norms(network) if self._repeats or processes.size > 1 else []
        self._waiting: list[_Pass] = []

    def run(self, count: int, compute: Compute) -> Tensor:
        """The outputs [V, count, ...] for the whole batch."""
        processes, parts = split(count, self.processes, self._micro_batch)
        if processes.size == len(parts) == 1:
            return compute(parts[0])
        seed = int(torch.randint(2**62, ()))

        def repeatable(part: slice) -> Tensor:
            torch.manual_seed(seed + part.start)  # dropout must fall the same way twice
            return compute(part)

        learns, gathered = torch.is_grad_enabled(), None
        with (
            synchronised(self._norms, processes),
            _without_graph() if len(parts) > 1 else nullcontext(),
        ):
            for part in parts:
                own = repeatable(part)
                if gathered is None:
                    gathered = own.new_zeros(len(own), count, *own.shape[2:])
                gathered[:, part] = own.detach()
        torch.manual_seed(seed)  # the same on every process again
        assert gathered is not None
        processes.all_reduce(gathered)
        if learns:
            kept = own if len(parts) == 1 else None
            self._waiting.append(
                _Pass(gathered.requires_grad_(), processes, parts, repeatable, kept)
            )
        return gathered

    def backward(self, loss: Tensor) -> None:
        """Leave gradients whose mean over the processes is the whole batch's."""
        with keeping_running_statistics(self._norms if self._repeats else []):
            loss.backward()
            while self._waiting:
                self._finish(self._waiting.pop())

    def _finish(self, waiting: _Pass) -> None:
        gradient = waiting.gathered.grad
        assert gradient is not None
        with synchronised(self._norms, waiting.processes):
            for part in waiting.parts:
                with self._autocast():
                    own = waiting.again(part) if waiting.kept is None else waiting.kept
                if own.requires_grad:
                    # Every process has the heads' whole gradient, but only its share of this one.
                    own.backward(gradient[:, part] * waiting.processes.size)


@contextmanager
def _without_graph() -> Iterator[None]:
    with torch.no_grad():
        yield
    torch.clear_autocast_cache()  # its copies of the weights would take no gradient

"""Running a command on the processes that torchrun or SLURM's srun started."""

import atexit
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fewlabel.errors import InputError
from fewlabel.runtime.devices import cuda_fault
from fewlabel.runtime.launch import launch, set_rendezvous_address
from fewlabel.runtime.process_group import (
    ProcessGroup,
    explaining_lost_contact,
    using_group,
)
from fewlabel.runtime.progress import silence
from fewlabel.runtime.signals import ending_on_signals

Result = TypeVar("Result")

_LONGEST_WAIT = timedelta(days=7)  # the first process may be decoding a million images


def run_together(command: Callable[[], Result], description: str) -> Result:
    """Run `command` on every process. All get the first one's result, or the same error."""
    processes = _join()
    descriptions = processes.gather(description)
    if other := next((each for each in descriptions if each != descriptions[0]), None):
        raise InputError(
            f"Every process must make the same call, but one made {descriptions[0]} and another "
            f"{other}. For separate runs, start separate jobs."
        )
    with using_group(processes), silence() if processes.rank else nullcontext():
        try:
            result = command()
        except BaseException as error:
            processes.share_failure(error)
            raise
    return processes.from_first(result)


@cache
def _join() -> ProcessGroup:
    place, count = launch(), torch.cuda.device_count()
    own = place.local_rank % max(count, 1)  # SLURM may show each task its own GPU alone
    if cuda := bool(count) and not cuda_fault(f"cuda:{own}"):
        torch.cuda.set_device(own)
    backend, ours = "cpu:gloo,cuda:nccl" if cuda else "gloo", not dist.is_initialized()
    with explaining_lost_contact(), ending_on_signals():
        if ours:
            set_rendezvous_address()
            dist.init_process_group(backend, rank=place.rank, world_size=place.size)
        tensors: Any = dist.new_group(backend=backend)
        objects: Any = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
    processes = ProcessGroup(dist.get_rank(), dist.get_world_size(), tensors, objects)
    gpus = processes.gather(str(torch.cuda.get_device_properties().uuid) if cuda else None)
    processes.gpu_count = len(set(gpus) - {None})

    @atexit.register
    def leave() -> None:
        # NCCL would wait for an exchange that a failed process never joins.
        if ours and dist.is_initialized() and not (processes.broken and cuda):
            dist.destroy_process_group()

    return processes

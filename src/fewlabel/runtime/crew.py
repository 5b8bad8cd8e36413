"""The first process runs a command; the others hold copies of what it computes with.

So only one process plans, reads the clock and writes files, and no two can disagree. An error
between two calls is passed on to all. One inside a call ends its process, and the others notice.
"""

import atexit
import io
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fewlabel.errors import FewlabelError, InputError, TrainingError
from fewlabel.runtime.launch import launch, set_rendezvous_address
from fewlabel.runtime.process_group import SINGLE_PROCESS, ProcessGroup, explaining_lost_contact
from fewlabel.runtime.progress import silence
from fewlabel.runtime.signals import deferring_signals, ending_on_signals

Result = TypeVar("Result")

_WAIT_FOR_ORDERS = timedelta(days=7)  # the leader may be decoding a million images
_CANCELLED = ("cancelled",)


@dataclass
class _Crew:
    processes: ProcessGroup
    orders: "dist.ProcessGroup"  # on the CPU
    gpus: list[str]  # each process's, by its UUID; empty where it has none
    leading: bool = False  # whether this process is the leader, and inside a command
    in_step: bool = True  # false after a failure that the others may still be waiting in

    @contextmanager
    def together(self) -> Iterator[None]:
        if not self.in_step:
            raise TrainingError("An earlier failure has parted the processes. Start them again.")
        self.in_step = False
        yield
        self.in_step = True

    def exchange(self, order: Any = None, *, signalled: bool = False) -> Any:
        """Pass the leader's order to all. A signal that any process got cancels a call."""
        with self.together():
            return self._exchange(order, signalled)

    def lead_call(self, thing: Any, *call: Any) -> Any:
        while True:
            with self.together():
                if self._exchange(("call", *call), signalled=False) is not _CANCELLED:
                    return self.compute(thing, *call)
            # The others now wait for an order, so the handler may raise.
            signal.raise_signal(signal.SIGTERM)

    def compute(
        self, thing: Any, function: Callable[..., Any], arguments: Any, collect: bool
    ) -> Any:
        result = function(thing, *arguments, processes=self.processes)
        if not collect:
            return result
        results = [None] * self.processes.size if self.leading else None
        with explaining_lost_contact():
            dist.gather_object(result, results, 0, self.orders)
        return results

    def _exchange(self, order: Any, signalled: bool) -> Any:
        box, signals = [order], torch.tensor([int(signalled)])
        with explaining_lost_contact():
            dist.broadcast_object_list(box, 0, self.orders)
            dist.all_reduce(signals, group=self.orders)
        return _CANCELLED if signals.item() and box[0][0] == "call" else box[0]


_joined: _Crew | None = None


@dataclass(frozen=True)
class Copies:
    """Runs `function(copy, *arguments, team=team)` on every process at once."""

    thing: Any
    crew: _Crew | None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """The leader's result."""
        if self.crew is None:
            return function(self.thing, *arguments, processes=SINGLE_PROCESS)
        return self.crew.lead_call(self.thing, function, arguments, False)

    def collect(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """Each process's result."""
        if self.crew is None:
            return [self.call(function, *arguments)]
        return self.crew.lead_call(self.thing, function, arguments, True)


@contextmanager
def copied(thing: object) -> Iterator[Copies]:
    """Give every process a copy, for this block. In nested blocks, call only the innermost."""
    crew = _joined if _joined and _joined.leading else None
    if crew:
        crew.exchange(("hold", _packed(thing)))
    try:
        yield Copies(thing, crew)
    finally:
        if crew and crew.in_step:
            crew.exchange(("drop",))


def process_count() -> int:
    """How many processes `copied` would reach."""
    return _joined.processes.size if _joined and _joined.leading else 1


def gpu_count() -> int:
    """How many different GPUs those processes have."""
    return len(set(filter(None, _joined.gpus))) if _joined else 0


def led(command: Callable[[], Result], description: str) -> Result:
    """Run `command` on the first process with the others' help. All get its result or error."""
    global _joined
    crew = _joined = _join()
    if crew.leading:
        return command()
    descriptions = [""] * crew.processes.size
    with crew.together(), explaining_lost_contact():
        dist.all_gather_object(descriptions, description, crew.orders)
    if other := next((each for each in descriptions if each != descriptions[0]), None):
        raise InputError(
            f"Every process must make the same call, but one made {descriptions[0]} and another "
            f"{other}. For separate runs, start separate jobs."
        )
    return _help(crew) if crew.processes.rank else _lead(crew, command)


def _lead(crew: _Crew, command: Callable[[], Result]) -> Result:
    crew.leading = True
    try:
        result = command()
    except BaseException as error:
        crew.leading = False
        if crew.in_step:
            known = isinstance(error, FewlabelError | OSError | KeyboardInterrupt)
            crew.exchange(("raise", error if known else FewlabelError("The first process failed.")))
        raise
    crew.leading = False
    crew.exchange(("return", result))
    return result


def _help(crew: _Crew) -> Any:
    held = []
    with silence(), deferring_signals() as signals:
        while True:
            match crew.exchange(signalled=bool(signals)):
                case "hold", packed:
                    held.append(_unpacked(packed))
                    del packed
                case ("drop",):
                    held.pop()
                case "call", function, arguments, collect:
                    with crew.together():
                        crew.compute(held[-1], function, arguments, collect)
                case ("cancelled",):
                    signals.clear()  # the leader knows
                case "return", result:
                    return result
                case "raise", error:
                    error.from_leader = True  # who has told the user
                    raise error


@cache
def _join() -> _Crew:
    place, cuda = launch(), torch.cuda.is_available()
    if cuda:  # SLURM may show each task its own GPU alone
        torch.cuda.set_device(place.local_rank % torch.cuda.device_count())
    backend, ours = "cpu:gloo,cuda:nccl" if cuda else "gloo", not dist.is_initialized()
    gpu = str(torch.cuda.get_device_properties().uuid) if cuda else ""
    with explaining_lost_contact(), ending_on_signals():
        if ours:
            set_rendezvous_address()
            dist.init_process_group(backend, rank=place.rank, world_size=place.size)
        tensors: Any = dist.new_group(backend=backend)
        orders: Any = dist.new_group(backend="gloo", timeout=_WAIT_FOR_ORDERS)
        gpus = [""] * dist.get_world_size()
        dist.all_gather_object(gpus, gpu, orders)
    crew = _Crew(ProcessGroup(dist.get_rank(), len(gpus), tensors), orders, gpus)

    @atexit.register
    def leave() -> None:
        # NCCL would wait for an exchange that a failed process never joins.
        if ours and dist.is_initialized() and (crew.in_step or not cuda):
            dist.destroy_process_group()

    return crew


def _packed(thing: object) -> bytes:
    file = io.BytesIO()
    torch.save(thing, file, pickle_protocol=4)
    return file.getvalue()


def _unpacked(packed: bytes) -> Any:
    def here(storage: Any, place: str) -> Any:
        return storage if place == "cpu" else storage.cuda()  # this process's own GPU

    return torch.load(io.BytesIO(packed), map_location=here, weights_only=False)

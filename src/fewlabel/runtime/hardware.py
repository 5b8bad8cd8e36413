"""The device to compute on, and the precision that is fastest on it."""

import ctypes
import os
import platform
import shutil
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from fewlabel.errors import InputError, counted, some_of
from fewlabel.runtime.devices import ResizingOnCpu, choose_device, computes_int8, fastest_precision
from fewlabel.runtime.launch import launch
from fewlabel.runtime.process_group import current_group
from fewlabel.runtime.system import usable_cores, usable_memory

_PRECISIONS = ("auto", "float32", "bfloat16", "float16", "int8")
_USUAL_FLOPS = 100e9  # a second, on a machine of slowness one
_OVERLAPPED_BYTES = 1 << 20  # a copy this large runs beside the previous step's work


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bfloat16: bool
    micro_batch: int | None = None  # the most images that an encoder trains on at once
    checkpoint_activations: bool = False
    compiles: bool = False  # the encoder's blocks, in training
    int8: bool = False  # for embedding
    float16: bool = False  # for GPUs without bfloat16; training then scales the loss
    may_use_int8: bool = False  # in a feature store that is asked to be quick

    @property
    def dtype(self) -> torch.dtype:
        """Of matrix products."""
        if self.float16:
            return torch.float16
        return torch.bfloat16 if self.bfloat16 else torch.float32

    @property
    def can_compile(self) -> bool:
        """On a GPU, with the tools that torch.compile calls. On a CPU it gains too little."""
        if self.device.type != "cuda" or torch.cuda.get_device_capability(self.device)[0] < 7:
            return False
        headers = (Path(sysconfig.get_path("include")) / "Python.h").exists()
        return all([find_spec("triton"), shutil.which("gcc"), headers])

    def memory_bytes(self) -> int:
        """This process's share of all the memory, used or not, so that the answer never varies."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return usable_memory() // launch().local_size

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Around every forward pass."""
        kind = self.device.type
        if kind == "meta":  # where a step is traced, not computed
            yield
            return
        halves = self.dtype != torch.float32
        with (
            torch.autocast(kind, self.dtype if halves else torch.bfloat16, enabled=halves),
            ResizingOnCpu() if kind == "mps" else nullcontext(),
        ):
            yield

    def synchronize(self) -> None:
        """Wait for queued work, so that a timing measures it."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def flops_per_second(self) -> float:
        """The best rate of a few large matrix products."""
        side, timings = 1024 if self.device.type == "cpu" else 4096, []
        matrix = torch.randn(side, side, device=self.device).to(self.dtype)
        for _ in range(10):
            began = time.perf_counter()
            torch.mm(matrix, matrix)
            self.synchronize()
            timings.append(time.perf_counter() - began)
        return 2 * side**3 / min(timings)

    def __str__(self) -> str:
        threads, processes = torch.get_num_threads(), current_group().size
        detail = f" ({counted(threads, 'thread')})" if self.device.type == "cpu" else ""
        several = f"{processes} processes, each on " if processes > 1 else ""
        return f"{several}{self.device}{detail} in {str(self.dtype).removeprefix('torch.')}"


def cpu_slowness() -> float:
    """How long computing takes just now, whatever else is running, beside a usual machine."""
    side, repeats = 384, 16
    matrix, began = torch.ones(side, side), time.perf_counter()
    for _ in range(repeats):
        torch.mm(matrix, matrix)
    # Beyond the usual speed, the later steps are bound by memory and by Python.
    return max(0.7, (time.perf_counter() - began) * _USUAL_FLOPS / (2 * repeats * side**3))


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy from the CPU. Only CUDA may skip the wait: elsewhere the source could be freed first."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    pinned = tensor.contiguous().pin_memory()  # a copy from pageable memory makes the host wait
    if tensor.nbytes < _OVERLAPPED_BYTES:
        return pinned.to(device, non_blocking=True)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        sent = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    sent.record_stream(computing)
    return sent


def spare_bytes(device: torch.device) -> float:
    """Room on a GPU for data. Three quarters of its memory may be planned for the training."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return min(0.15 * total, free / 2)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def select_hardware(
    device: str = "auto",
    precision: str = "auto",
    *,
    micro_batch: int | None = None,
    checkpoint_activations: bool = False,
) -> Hardware:
    chosen = choose_device(device)
    if precision not in _PRECISIONS:
        raise InputError(f"Unknown --precision {precision!r}. Use one of {some_of(_PRECISIONS)}.")
    has_int8 = precision in ("auto", "int8") and computes_int8(chosen)
    int8, may_use_int8 = precision == "int8", False
    if int8 and not has_int8:
        raise InputError(
            "--precision int8 needs an x86 CPU with AVX2 as --device, and a PyTorch that has "
            "oneDNN's integer products. Leave it out."
        )
    if "OMP_NUM_THREADS" not in os.environ:  # PyTorch counts cores that a container may not use
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    if chosen.type == "cpu":
        _reuse_freed_memory()
    elif chosen.type == "cuda":
        torch.backends.cudnn.benchmark = True  # a run's shapes never change
    if precision in ("auto", "int8"):  # the same in every process, though their machines may differ
        may_use_int8 = all(current_group().gather(has_int8))
        fastest = set(current_group().gather(fastest_precision(chosen)))
        precision = fastest.pop() if len(fastest) == 1 else "float32"
    return Hardware(
        chosen,
        precision == "bfloat16",
        micro_batch,
        checkpoint_activations,
        int8=int8,
        may_use_int8=may_use_int8,
        float16=precision == "float16",
    )


def _reuse_freed_memory() -> None:
    """Stop glibc returning each step's temporaries, which the next step would fault back in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)

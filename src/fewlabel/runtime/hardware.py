"""The device to compute on, and the precision that is fastest on it."""

import ctypes
import platform
import shutil
import sysconfig
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from fewlabel.errors import InputError, counted, some_of
from fewlabel.runtime.launch import launch
from fewlabel.runtime.process_group import current_group

_OVERLAPPED_BYTES = 1 << 20  # a copy this large runs beside the previous step's work


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bfloat16: bool
    micro_batch: int | None = None  # the most images that an encoder trains on at once
    checkpoint_activations: bool = False
    compiles: bool = False  # the encoder's blocks, in training
    int8: bool = False  # for embedding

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
        return psutil.virtual_memory().total // launch().local_size

    def autocast(self) -> AbstractContextManager[object]:
        if self.device.type == "meta":  # where a step is traced, not computed
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def synchronize(self) -> None:
        """Wait for queued work, so that a timing measures it."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def flops_per_second(self) -> float:
        """The best rate of a few large matrix products."""
        side, timings = 1024 if self.device.type == "cpu" else 4096, []
        matrix = torch.randn(side, side, device=self.device)
        matrix = matrix.bfloat16() if self.bfloat16 else matrix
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
        return f"{several}{self.device}{detail} in {'bfloat16' if self.bfloat16 else 'float32'}"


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
    processes = current_group()
    available = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if processes.size > 1:
        available = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]  # each its own GPU
    name = available[0] if device == "auto" else device
    name = "cuda:0" if name == "cuda" and "cuda:0" in available else name
    if name not in available:
        raise InputError(
            f"There is no device {device!r} to use here. Give --device one of {some_of(available)}."
        )
    if name == "cuda" and processes.gpu_count < processes.size:
        raise InputError(
            f"Each of the {processes.size} processes needs a GPU of its own, and they have "
            f"{processes.gpu_count} in all. Start one process for each GPU, or give --device cpu."
        )
    if precision not in ("auto", "float32", "bfloat16", "int8"):
        raise InputError(f"Unknown --precision {precision!r}. Use auto, float32, bfloat16 or int8.")
    chosen = torch.device(name)
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if precision == "int8" and not (name == "cpu" and has_avx2):
        raise InputError("--precision int8 needs an x86 CPU with AVX2, as --device. Leave it out.")
    if chosen.type == "cpu":
        _reuse_freed_memory()
    elif chosen.type == "cuda":
        torch.backends.cudnn.benchmark = True  # a run's shapes never change
    bfloat16 = precision == "bfloat16"
    if precision == "auto":  # the same in every process, though their machines may differ
        bfloat16 = all(processes.gather(_has_bfloat16(chosen)))
    return Hardware(chosen, bfloat16, micro_batch, checkpoint_activations, int8=precision == "int8")


def _has_bfloat16(device: torch.device) -> bool:
    """Native support only: emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        if not hasattr(torch.cpu, "get_capabilities"):  # before 2.11; each CPU with AMX has this
            return getattr(torch.cpu, "_is_avx512_bf16_supported")()  # noqa: B009
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return False


def _reuse_freed_memory() -> None:
    """Stop glibc returning each step's temporaries, which the next step would fault back in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)

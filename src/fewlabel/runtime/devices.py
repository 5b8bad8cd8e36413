"""Choosing a device that works, and what each kind of device can do."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fewlabel.errors import InputError, first_line, some_of
from fewlabel.runtime.process_group import current_group
from fewlabel.runtime.progress import say

_REMEDY = (
    "Update the driver, or install a PyTorch that is built for this card: a V100 or an older one "
    "needs the build for CUDA 12.6."
)


def choose_device(asked: str) -> torch.device:
    processes = current_group()
    if processes.size > 1:
        listed = ["cuda"] if torch.cuda.device_count() else []  # each process has its own GPU
    else:
        listed = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        listed += ["mps"] if torch.backends.mps.is_available() else []
    listed.append("cpu")
    name = listed[0] if asked == "auto" else asked
    name = "cuda:0" if name == "cuda" and "cuda:0" in listed else name
    if name not in listed:
        raise InputError(
            f"There is no device {asked!r} to use here. Give --device one of {some_of(listed)}."
        )
    faults = processes.gather(cuda_fault(name) if name.startswith("cuda") else None)
    if fault := next(filter(None, faults), None):
        if asked != "auto":
            raise InputError(f"CUDA does not work here ({fault}). {_REMEDY} Or give --device cpu.")
        say(f"Using the CPU, since CUDA does not work here ({fault}). {_REMEDY}")
        return torch.device("cpu")
    if name == "cuda" and processes.gpu_count < processes.size:
        raise InputError(
            f"Each of the {processes.size} processes needs a GPU of its own, and they have "
            f"{processes.gpu_count} in all. Start one process for each GPU, or give --device cpu."
        )
    return torch.device(name)


@cache
def cuda_fault(name: str) -> str | None:
    """Why this GPU cannot compute, if it cannot.

    A card is counted even if its driver is too old, or this PyTorch has no kernels for it.
    """
    try:
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return first_line(error)
    return None


def fastest_precision(device: torch.device) -> str:
    """By native support only: emulated half precision is many times slower than float32."""
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        if generation >= 8:  # Ampere
            return "bfloat16"
        return "float16" if generation == 7 else "float32"  # Volta had the first tensor cores
    return "bfloat16" if device.type == "cpu" and _cpu_has_bfloat16() else "float32"


def _cpu_has_bfloat16() -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if not hasattr(torch.cpu, "get_capabilities"):  # before 2.11; each CPU with AMX has this
        return getattr(torch.cpu, "_is_avx512_bf16_supported")()  # noqa: B009
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def computes_int8(device: torch.device) -> bool:
    """Whether an encoder can run in 8-bit integers there."""
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and has_avx2 and _integer_products_work()


@cache
def _integer_products_work() -> bool:
    """Try the operators that models/int8.py calls. They are private, so PyTorch may change them."""
    rows, weight = torch.full((4, 4), 3, dtype=torch.uint8), torch.ones(4, 4, dtype=torch.int8)
    scales, zeros, bias = torch.ones(4), torch.zeros(4, dtype=torch.int64), torch.ones(4)
    try:
        packed = torch.ops.onednn.qlinear_prepack(weight, None)
        product = partial(
            torch.ops.onednn.qlinear_pointwise, rows, 1.0, 1, packed, scales, zeros, bias, 1.0, 0
        )
        floats, rounded = product(torch.float32, "none", [], ""), product(None, "gelu", [], "none")
        shape = [1, 1], [0, 0], [1, 1], 1  # stride, padding, dilation and groups
        packed = torch.ops.onednn.qconv_prepack(
            weight[..., None, None], scales, 1.0, 0, *shape, None
        )
        maps = torch.ops.onednn.qconv_pointwise(
            rows[..., None, None] - 1, 1.0, 0, packed, scales, zeros, bias, *shape,
            1.0, 0, None, "relu", [], "",
        )  # fmt: skip
    except (AttributeError, RuntimeError, TypeError):
        return False
    expected = 4 * (3 - 1) + 1  # which GELU leaves as it is
    return all((each == expected).all() for each in (floats, rounded, maps))


class ResizingOnCpu(TorchFunctionMode):
    """For MPS, whose antialiased resizing has no backward pass. ViTs resize their positions so."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_resizing = function is torch.nn.functional.interpolate and kwargs.get("antialias")
        if is_resizing and args[0].requires_grad:
            return function(args[0].cpu(), *args[1:], **kwargs).to(args[0].device)
        return function(*args, **kwargs)

"""Batch norm whose statistics span all the processes. PyTorch's own runs only on GPUs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from fewlabel.runtime.process_group import ProcessGroup


def batch_norms(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if isinstance(module, _BatchNorm)]


@contextmanager
def synchronised(norms: Sequence[nn.Module], processes: ProcessGroup) -> Iterator[None]:
    """The layers keep their class, which in timm's may add an activation."""

    def forward(own: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        with _Synchronised(processes):
            return own(inputs)

    changed = norms if processes.size > 1 else ()
    for norm in changed:
        norm.forward = partial(forward, norm.forward)
    try:
        yield
    finally:
        for norm in changed:
            del norm.forward


@contextmanager
def keeping_running_statistics(norms: Sequence[nn.Module]) -> Iterator[None]:
    """Undo what a repeated pass adds to the running statistics."""
    buffers = [buffer for norm in norms for buffer in norm.buffers()]
    before = [buffer.clone() for buffer in buffers]
    yield
    for buffer, value in zip(buffers, before, strict=True):
        buffer.copy_(value)


class _Synchronised(TorchFunctionMode):
    def __init__(self, processes: ProcessGroup) -> None:
        super().__init__()
        self.processes = processes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not F.batch_norm or not kwargs["training"]:
            return func(*args, **(kwargs or {}))
        settings = (kwargs[name] for name in ("weight", "bias", "momentum", "eps"))
        return _Normalise.apply(*args, *settings, self.processes)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,  # [B, C, ...]
        running_mean: Tensor | None,
        running_variance: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
        processes: ProcessGroup,
    ) -> Tensor:
        wide = torch.promote_types(inputs.dtype, torch.float32)
        variance, mean = torch.var_mean(inputs.to(wide), _pooled(inputs), correction=0)
        # In float64, where the mean square less the squared mean does not cancel.
        moments = torch.stack([torch.ones_like(mean), mean, variance]).double()
        moments[2] += moments[1] ** 2
        count, total, squares = processes.all_reduce(moments * inputs[:, 0].numel())
        mean, variance = total / count, (squares / count - (total / count) ** 2).clamp(min=0)
        mean, variance, count = mean.to(wide), variance.to(wide), count.to(wide)
        if running_mean is not None and running_variance is not None:
            running_mean.lerp_(mean, momentum)
            running_variance.lerp_(variance * count / (count - 1), momentum)
        ctx.processes = processes
        ctx.save_for_backward(inputs, weight, mean, (variance + eps).rsqrt(), count)
        return F.batch_norm(inputs, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, mean, scale, count = ctx.saved_tensors
        shape, pooled = (-1, *[1] * (inputs.ndim - 2)), _pooled(inputs)
        normal, gradient = (inputs - mean.view(shape)) * scale.view(shape), gradient.to(mean.dtype)
        own = [(gradient * normal).sum(pooled), gradient.sum(pooled)]  # for the weight and bias
        along, offset = (ctx.processes.all_reduce(torch.stack(own)) / count).view(2, *shape)
        gain = scale if weight is None else scale * weight
        back = ((gradient - offset - normal * along) * gain.view(shape)).to(inputs.dtype)
        for_weight, for_bias = (None, None) if weight is None else own
        return back, None, None, for_weight, for_bias, None, None, None


def _pooled(inputs: Tensor) -> list[int]:
    return [0, *range(2, inputs.ndim)]

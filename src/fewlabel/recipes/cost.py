"""What a recipe costs, counted by tracing one step on tensors that hold no data."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from fewlabel.augment.views import ViewSpec
from fewlabel.methods.base import Setup
from fewlabel.methods.batch import Batch, View
from fewlabel.models.encoder import Architecture
from fewlabel.recipes.recipe import Recipe
from fewlabel.runtime.passes import Compute

_BFLOAT16_SHARE = 0.65  # of float32's activations: norms and the residual stream stay wide


@dataclass(frozen=True)
class Cost:
    encoder_parameters: int
    trained_parameters: int
    flops_per_image: float  # of matrix products and convolutions, forward and back, over all views
    state_bytes: int  # weights, gradients and the optimiser's state
    head_bytes: int  # that the heads and the loss keep for the backward pass, for the whole batch
    pass_bytes: list[int]  # that each pass through an encoder keeps, for one image
    gathered_bytes: int  # the passes' outputs for the whole batch, which processes exchange
    encoder_flops_per_image: float  # the part of the FLOPs that processes share
    batch_size: int

    def memory_bytes(self, *, processes: int = 1, micro_batch: int | None = None) -> int:
        """For each process. In turns, only one pass keeps its activations at a time."""
        share = math.ceil(self.batch_size / processes)
        in_turns = micro_batch is not None and micro_batch < share
        passes = (
            (micro_batch or 0) * max(self.pass_bytes) if in_turns else share * sum(self.pass_bytes)
        )
        return self.state_bytes + self.head_bytes + passes


def fitting_micro_batch(cost: Cost, *, processes: int, available: float, least: int) -> int | None:
    """The most images at once that fit, as a power of two; None if a process's whole share does."""
    share = math.ceil(cost.batch_size / processes)
    smaller = [2**power for power in range(share.bit_length(), -1, -1) if least <= 2**power < share]
    for size in (None, *smaller):
        if cost.memory_bytes(processes=processes, micro_batch=size) <= available:
            break
    return size


def count_cost(
    recipe: Recipe, spec: Architecture, setup: Setup, *, bfloat16: bool, recomputes: bool = False
) -> Cost:
    """Also refuses every setting that building the method would."""
    with torch.device("meta"):
        encoder = spec.build()
        encoder.require_size(setup.image_size)
        encoder.freeze(recipe.frozen_fraction)
        method = recipe.build(encoder, setup)
    if recomputes:
        encoder.checkpoint_activations()
    B, state = setup.batch_size, [*method.parameters(), *method.buffers()]
    counter, kept = FlopCounterMode(display=False), _Activations()
    passes: list[tuple[Tensor, Tensor, list[Tensor]]] = []  # output, its stand-in, activations
    forward_flops = []

    def run(count: int, compute: Compute) -> Tensor:
        flops, before = counter.get_total_flops(), len(kept.tensors)
        output = compute(slice(count))
        forward_flops.append(counter.get_total_flops() - flops)
        stand_in = output.detach().requires_grad_(output.requires_grad)
        passes.append((output, stand_in, kept.tensors[before:]))
        del kept.tensors[before:]
        return stand_in

    def view(spec: ViewSpec) -> View:
        def render(images: Tensor) -> Tensor:
            return torch.empty(
                spec.count * len(images), encoder.channels, spec.size, spec.size, device="meta"
            )

        return View(spec.count, torch.arange(B), render, run)

    def batch(specs: Sequence[ViewSpec]) -> Batch:
        rows, labels = torch.empty(2, B, dtype=torch.int64, device="meta")
        return Batch(
            [*map(view, specs)], rows, labels, torch.Generator(), 1.0, lambda s: batch([s])
        )

    def activation_bytes(tensors: list[Tensor]) -> int:
        wide = _bytes(chain(tensors, state)) - _bytes(state)
        return round(wide * (_BFLOAT16_SHARE if bfloat16 else 1))

    with counter:
        with kept, saved_tensors_hooks(kept.note, lambda tensor: tensor):
            loss = method.loss(batch(method.views))
        loss.total.backward()
        head_flops = counter.get_total_flops() - sum(forward_flops)
        for output, stand_in, _ in passes:
            if output.requires_grad:
                output.backward(stand_in.grad)
    trained = sum(weight.numel() for weight in method.parameters() if weight.requires_grad)
    slots = 2 if recipe.optimizer.name == "adamw" else 1
    return Cost(
        encoder_parameters=sum(weight.numel() for weight in encoder.parameters()),
        trained_parameters=trained,
        flops_per_image=counter.get_total_flops() / B,
        state_bytes=_bytes(state) + 4 * trained * (1 + slots),
        head_bytes=activation_bytes(kept.tensors),
        pass_bytes=[activation_bytes(tensors) // B for _, _, tensors in passes],
        gathered_bytes=sum(output.nbytes for output, _, _ in passes),
        encoder_flops_per_image=(counter.get_total_flops() - head_flops) / B,
        batch_size=B,
    )


class _Activations(TorchFunctionMode):
    """Collects what autograd keeps, taking attention as fused: its weights are never stored."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def note(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor.detach())
        return self.tensors[-1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        before = len(self.tensors)
        result = func(*args, **(kwargs or {}))
        if func is F.scaled_dot_product_attention and result.requires_grad:
            self.tensors[before:] = args[:3]
        return result


def _bytes(tensors: Iterable[Tensor]) -> int:
    """The memory under these tensors, of which some may be views of others."""
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})

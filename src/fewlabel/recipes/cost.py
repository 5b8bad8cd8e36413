"""What a recipe costs, counted by tracing one step on tensors that hold no data."""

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
from fewlabel.methods.base import Batch, Setup
from fewlabel.models.architectures import EncoderSpec, build_encoder
from fewlabel.recipes.recipe import Recipe

_BFLOAT16_SHARE = 0.65  # of float32's activations: norms and the residual stream stay wide


@dataclass(frozen=True)
class Cost:
    encoder_parameters: int
    trained_parameters: int
    flops_per_image: float  # of matrix products and convolutions, forward and back, over all views
    state_bytes: int  # weights, gradients and the optimiser's state
    activation_bytes: int  # that one batch keeps for the backward pass

    @property
    def memory_bytes(self) -> int:
        return self.state_bytes + self.activation_bytes


def count_cost(recipe: Recipe, spec: EncoderSpec, setup: Setup, *, bfloat16: bool) -> Cost:
    """Also refuses every setting that building the method would."""
    with torch.device("meta"):
        encoder = build_encoder(spec)
        encoder.require_size(setup.image_size)
        encoder.freeze(recipe.frozen_fraction)
        method = recipe.method_settings.build(encoder, setup)

    def batch(specs: Sequence[ViewSpec]) -> Batch:
        B = setup.batch_size
        views = [torch.empty(s.count * B, 3, s.size, s.size, device="meta") for s in specs]
        labels = torch.empty(B, dtype=torch.int64, device="meta")
        return Batch(views, labels, torch.Generator(), 1.0, lambda spec: batch([spec]))

    with FlopCounterMode(display=False) as counter:
        with _Activations() as kept, saved_tensors_hooks(kept.note, lambda tensor: tensor):
            loss = method.loss(batch(method.views))
        loss.total.backward()
    trained = sum(weight.numel() for weight in method.parameters() if weight.requires_grad)
    slots = 2 if recipe.optimizer.name == "adamw" else 1
    state = [*method.parameters(), *method.buffers()]
    activations = _bytes(chain(kept.tensors, state)) - _bytes(state)
    return Cost(
        encoder_parameters=sum(weight.numel() for weight in encoder.parameters()),
        trained_parameters=trained,
        flops_per_image=counter.get_total_flops() / setup.batch_size,
        state_bytes=_bytes(state) + 4 * trained * (1 + slots),
        activation_bytes=round(activations * (_BFLOAT16_SHARE if bfloat16 else 1)),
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

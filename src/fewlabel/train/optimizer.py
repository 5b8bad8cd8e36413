"""The optimiser, its parameter groups and its schedules."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from fewlabel.methods.base import Method
from fewlabel.runtime.config import Fraction, Settings
from fewlabel.runtime.schedules import cosine, warmup_cosine


class OptimizerSettings(Settings):
    name: Literal["adamw", "lars", "sgd"] = "adamw"
    learning_rate: PositiveFloat = 1e-3
    start_learning_rate: NonNegativeFloat = 0.0
    final_learning_rate: NonNegativeFloat = 0.0
    reference_batch_size: PositiveInt | None = None  # if set, rates scale by batch size over this
    encoder_rate_factor: NonNegativeFloat = 1.0
    layer_decay: Fraction = 1.0  # each earlier block of the encoder learns this much more slowly
    warmup_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    weight_decay: NonNegativeFloat = 0.05
    final_weight_decay: NonNegativeFloat | None = None
    clip_gradient_norm: PositiveFloat | None = None
    schedule_length: Annotated[float, Field(ge=1)] = 1.0  # in runs; MSN stops before its end


class LARS(torch.optim.Optimizer):
    """SGD with momentum, where a weight matrix's step is in proportion to its own norm.

    This is Layer-wise Adaptive Rate Scaling (You, Gitman and Ginsburg 2017, arXiv 1708.03888).
    Biases and normalisation gains take plain steps. timm's takes other steps, since it divides by
    the sum of the gradient's and the decay's norms, and this by the norm of their sum.
    """

    def __init__(
        self, groups: list[dict[str, Any]], *, momentum: float = 0.9, trust: float = 0.001
    ) -> None:
        super().__init__(groups, {"lr": 0, "weight_decay": 0, "momentum": momentum, "trust": trust})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                update = weight.grad.add(weight, alpha=group["weight_decay"])
                if weight.ndim > 1:
                    weight_norm, update_norm = weight.norm(), update.norm()
                    ratio = group["trust"] * weight_norm / update_norm
                    update *= torch.where((weight_norm > 0) & (update_norm > 0), ratio, 1.0)
                state = self.state[weight]
                if "velocity" not in state:
                    state["velocity"] = torch.zeros_like(weight)
                state["velocity"].mul_(group["momentum"]).add_(update)
                weight.sub_(state["velocity"], alpha=group["lr"])


def build_optimizer(
    method: Method, settings: OptimizerSettings, *, batch_size: int
) -> torch.optim.Optimizer:
    scale = batch_size / (settings.reference_batch_size or batch_size)
    groups: dict[tuple[float, bool], dict[str, Any]] = {}
    stages = reversed(method.encoder.stages())
    depths = {weight: depth for depth, stage in enumerate(stages) for weight in stage}
    for name, weight in method.named_parameters():
        if weight.requires_grad:
            factor = scale * (settings.encoder_rate_factor if name.startswith("encoder.") else 1)
            factor *= settings.layer_decay ** depths.get(weight, 0)
            decays = weight.ndim > 1 and name not in method.no_weight_decay
            empty = {"params": [], "rate_factor": factor, "decays": decays}
            groups.setdefault((factor, decays), empty)["params"].append(weight)
    if settings.name == "lars":
        return LARS(list(groups.values()))
    if settings.name == "sgd":
        return torch.optim.SGD(list(groups.values()), momentum=0.9)
    return torch.optim.AdamW(list(groups.values()), fused=True)


def apply_schedules(
    optimizer: torch.optim.Optimizer, settings: OptimizerSettings, progress: float
) -> float:
    """Set the rates and weight decay for `progress` through the schedules; return the rate."""
    rate = warmup_cosine(
        settings.start_learning_rate,
        settings.learning_rate,
        settings.final_learning_rate,
        progress,
        warmup=settings.warmup_fraction / settings.schedule_length,
    )
    decay = settings.weight_decay
    if settings.final_weight_decay is not None:
        decay = cosine(decay, settings.final_weight_decay, progress)
    for group in optimizer.param_groups:
        group["lr"] = rate * group["rate_factor"]
        group["weight_decay"] = decay * group["decays"]
    return rate

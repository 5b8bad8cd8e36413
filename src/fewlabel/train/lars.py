"""Layer-wise Adaptive Rate Scaling (You, Gitman and Ginsburg 2017, arXiv 1708.03888)."""

from typing import Any

import torch


class LARS(torch.optim.Optimizer):
    """SGD with momentum, where a weight matrix's step is in proportion to its own norm.

    Biases and normalisation gains take plain steps.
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

"""A ViT's blocks in 8-bit integers, for encoders that take no gradient, on x86 CPUs.

The range of every activation is fixed beforehand, on drawn pictures. So no image affects another,
and most of the rounding happens inside the norms and oneDNN's matrix products.
R rows of tokens, D width.
"""

import copy
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewlabel.models.blocks import Block, attend

_MIDDLE = 128  # the byte that stands for zero
_GELU_FLOOR = 0.17  # GELU is never below minus this
_MARGIN = 1.3  # real images reach further than the drawn ones
# How much of a channel's range moves into the weights, as in SmoothQuant (Xiao et al. 2023).
_SMOOTHING = 0.8
_MOST_BLOCK_ERROR = 0.15  # a block with outliers has more, and stays in floats


@dataclass(frozen=True)
class Bytes:
    """How a layer's input [R, D] is stored: as `(x - centre) / steps + zero`, rounded."""

    centre: Tensor
    steps: Tensor
    zero: int
    mean: Tensor  # of the input

    @classmethod
    def by_channel(cls, seen: Tensor, weight: Tensor) -> "Bytes":
        mean = seen.mean(dim=0)
        reach, needed = (seen - mean).abs().amax(dim=0) + 1e-6, weight.abs().amax(dim=0) + 1e-6
        steps = reach**_SMOOTHING / needed ** (1 - _SMOOTHING)
        return cls(mean, steps * (reach / steps).max() * _MARGIN / 127, _MIDDLE, mean)

    @classmethod
    def after_gelu(cls, seen: Tensor) -> "Bytes":
        """One step for all channels, which is all that oneDNN's rounding takes."""
        step = (_MARGIN * seen.max().clamp(min=1) + _GELU_FLOOR) / 255
        mean, zero = seen.mean(dim=0), int((_GELU_FLOOR / step).ceil())
        return cls(torch.zeros_like(mean), step.expand_as(mean), zero, mean)


class Product:
    """A linear layer whose input comes as `given`."""

    def __init__(self, weight: Tensor, bias: Tensor, given: Bytes) -> None:
        scaled = weight * given.steps
        self.scales = _largest_to_store(scaled).clamp(min=1e-20) / 127
        levels = (scaled / self.scales[:, None]).round()
        rounded = levels * self.scales[:, None] / given.steps
        # The mean input gets the exact answer, whatever the rounding did to the weights.
        self.bias = bias + weight @ given.mean - rounded @ (given.mean - given.centre)
        self.packed = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        self.zero, self.zeros = given.zero, torch.zeros(len(weight), dtype=torch.int64)

    def _operands(self, rows: Tensor) -> tuple[object, ...]:
        return rows, 1.0, self.zero, self.packed, self.scales, self.zeros

    def to_floats(self, rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise(
            *self._operands(rows), self.bias, 1.0, 0, dtype, "none", [], ""
        )

    def through_gelu(self, rows: Tensor, wanted: Bytes) -> Tensor:
        step = float(wanted.steps[0])
        return torch.ops.onednn.qlinear_pointwise(
            *self._operands(rows), self.bias, step, wanted.zero, None, "gelu", [], "none"
        )


class Int8Block(nn.Module):
    """`seen` has what each of the block's linear layers was given."""

    def __init__(self, block: Block, seen: dict[nn.Module, Tensor]) -> None:
        super().__init__()
        qkv, proj, fc1, fc2 = block.attn.qkv, block.attn.proj, block.mlp.fc1, block.mlp.fc2
        first, mixed, second = (Bytes.by_channel(seen[n], n.weight) for n in (qkv, proj, fc1))
        self.heads, self.hidden = block.attn.heads, Bytes.after_gelu(seen[fc2])
        self.norm1, self.norm2 = _giving(block.norm1, first), _giving(block.norm2, second)
        # Attention takes a mean of the values, so they can be in the next layer's steps already.
        weight, bias, values = qkv.weight.clone(), qkv.bias.clone(), slice(-len(mixed.steps), None)
        weight[values] /= mixed.steps[:, None]
        bias[values] = (bias[values] - mixed.centre) / mixed.steps
        self.qkv, self.fc1 = Product(weight, bias, first), Product(fc1.weight, fc1.bias, second)
        self.proj = _branch_end(proj, block.ls1.gamma, mixed)
        self.fc2 = _branch_end(fc2, block.ls2.gamma, self.hidden)

    def forward(self, tokens: Tensor, *, class_only: bool = False) -> Tensor:
        B, N, D = tokens.shape
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
        stream = tokens.reshape(-1, D).float()
        qkv = self.qkv.to_floats(_rounded(self.norm1(stream)), dtype)
        mixed = attend(*qkv.view(B, N, 3, self.heads, -1).permute(2, 0, 3, 1, 4))
        mixed = _rounded(mixed.reshape(-1, D).float().add_(_MIDDLE + 0.5))
        stream = self.proj.to_floats(mixed).add_(stream)
        hidden = self.fc1.through_gelu(_rounded(self.norm2(stream)), self.hidden)
        return self.fc2.to_floats(hidden).add_(stream).view(B, N, D)


def _giving(norm: nn.LayerNorm, wanted: Bytes) -> nn.LayerNorm:
    """A norm whose output is in `wanted`'s steps, plus the half that rounding down takes away."""
    norm = copy.deepcopy(norm)
    norm.weight.div_(wanted.steps)
    norm.bias.sub_(wanted.centre).div_(wanted.steps).add_(wanted.zero + 0.5)
    return norm


def _branch_end(layer: nn.Linear, gamma: Tensor | None, given: Bytes) -> Product:
    scale = torch.ones_like(layer.bias) if gamma is None else gamma
    return Product(layer.weight * scale[:, None], layer.bias * scale, given)


def _rounded(rows: Tensor) -> Tensor:
    return rows.clamp_(0, 255).to(torch.int32).to(torch.uint8)  # quicker than in one step


def _largest_to_store(weight: Tensor) -> Tensor:
    """For each row, the largest value that must fit a signed byte: a weight, or a pair's sum."""
    largest = weight.abs().amax(dim=1)
    if not _pairs_overflow():
        return largest
    pairs = F.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(dim=2)
    return largest.maximum(pairs.abs().amax(dim=1))


@cache
def _pairs_overflow() -> bool:
    """Without VNNI, neighbouring products are added in 16 bits, which two whole bytes overflow."""
    rows, weight = torch.full((16, 64), 255, dtype=torch.uint8), torch.full((16, 64), 127)
    product = torch.ops.onednn.qlinear_pointwise(
        rows, 1.0, 0, torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), None),
        torch.ones(16), torch.zeros(16, dtype=torch.int64), None,
        1.0, 0, torch.float32, "none", [], "",
    )  # fmt: skip
    return bool(product.min() < 64 * 255 * 127)


def quantised_blocks(blocks: nn.ModuleList, tokens: Tensor) -> nn.ModuleList:
    """`blocks`, with those that bear it in integers. `tokens` [B, N, D] are the first one's input.

    The first stays as it is: in DINOv2, its rounding would cost more than all the others'.
    """
    chosen, tokens = nn.ModuleList(blocks[:1]), blocks[0](tokens)
    for block in blocks[1:]:
        exact, seen = _with_inputs(block, tokens)
        quick = Int8Block(cast(Block, block), seen)
        is_close = error(_pooled(quick(tokens)), _pooled(exact)) < _MOST_BLOCK_ERROR
        chosen.append(quick if is_close else block)
        tokens = exact
    return chosen


def error(rounded: Tensor, exact: Tensor) -> float:
    """How far rounding moves features [B, D], for how far they lie apart."""
    return float((rounded - exact).norm() / (exact - exact.mean(dim=0)).norm())


def _pooled(tokens: Tensor) -> Tensor:
    normed = F.layer_norm(tokens, tokens.shape[-1:])
    return torch.cat([normed[:, 0], normed.mean(dim=1)], dim=1)


def _with_inputs(block: nn.Module, tokens: Tensor) -> tuple[Tensor, dict[nn.Module, Tensor]]:
    """The block's output, and the rows that each of its linear layers was given."""
    seen: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for layer in block.modules():
            if isinstance(layer, nn.Linear):
                hook = layer.register_forward_pre_hook(
                    lambda own, inputs: seen.update({own: inputs[0].flatten(0, 1)})
                )
                hooks.enter_context(hook)
        return block(tokens), seen

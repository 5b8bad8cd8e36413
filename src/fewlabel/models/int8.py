"""Layers, and a ViT's blocks, in 8-bit integers, for encoders that take no gradient, on x86 CPUs.

The range of every activation is fixed beforehand, on drawn pictures. So no image affects another,
and most of the rounding happens inside the norms and oneDNN's matrix products.
R rows of tokens, D width.
"""

import copy
from collections.abc import Callable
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
_SMOOTHING_OF_MAPS, _MARGIN_OF_MAPS = 0.6, 1.6  # the same two, for a convnet
_USUAL_ROWS = 1536  # told of none, oneDNN may lay the weights out anew for each batch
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

    @classmethod
    def after_relu(cls, maps: Tensor, weight: Tensor) -> "Bytes":
        """For a convolution's input [B, D, H, W]. Zero stays zero, as its padding needs."""
        mean, reach = maps.mean(dim=(0, 2, 3)), maps.amax(dim=(0, 2, 3)) + 1e-6
        reach = reach.clamp(min=reach.mean())  # real images wake channels that drawn ones do not
        needed = weight.abs().amax(dim=(0, 2, 3)) + 1e-6
        steps = reach**_SMOOTHING_OF_MAPS / needed ** (1 - _SMOOTHING_OF_MAPS)
        steps *= (reach / steps).max() * _MARGIN_OF_MAPS / 255
        return cls(torch.zeros_like(mean), steps, 0, mean)


def _in_levels(weight: Tensor, bias: Tensor, given: Bytes) -> tuple[Tensor, Tensor, Tensor]:
    """`weight` [outputs, ..., D] as signed bytes, each output's scale, and the bias to go with."""
    scaled = (weight * given.steps).flatten(1)
    scales = _largest_to_store(scaled).clamp(min=1e-20) / 127
    levels = (scaled / scales[:, None]).round()
    rounded = (levels * scales[:, None]).view(weight.shape) / given.steps
    # The mean input gets the exact answer, whatever the rounding did to the weights.
    missed = weight @ given.mean - rounded @ (given.mean - given.centre)
    bias = bias + missed.reshape(len(bias), -1).sum(dim=1)
    return levels.view(weight.shape).to(torch.int8), scales, bias


class Product:
    """A linear layer whose input comes as `given`."""

    def __init__(self, weight: Tensor, bias: Tensor, given: Bytes) -> None:
        levels, self.scales, self.bias = _in_levels(weight, bias, given)
        self.packed = torch.ops.onednn.qlinear_prepack(levels, [_USUAL_ROWS, weight.shape[1]])
        self.zero, self.zeros = given.zero, torch.zeros(len(weight), dtype=torch.int64)

    def _operands(self, rows: Tensor) -> tuple[object, ...]:
        return rows, 1.0, self.zero, self.packed, self.scales, self.zeros

    def to_floats(self, rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise(
            *self._operands(rows), self.bias, 1.0, 0, dtype, "none", [], ""
        )

    def through_gelu(self, rows: Tensor, wanted: Bytes | None) -> Tensor:
        """In floats, if no bytes are `wanted`."""
        output = (float(wanted.steps[0]), wanted.zero, None) if wanted else (1.0, 0, torch.float32)
        return torch.ops.onednn.qlinear_pointwise(
            *self._operands(rows), self.bias, *output, "gelu", [], "none"
        )


class Convolution:
    """It takes maps as `given`. It gives floats, or after a ReLU the bytes that are `wanted`."""

    def __init__(self, layer: nn.Conv2d, given: Bytes, wanted: Bytes | None = None) -> None:
        assert layer.bias is not None
        steps = wanted.steps if wanted else torch.ones_like(layer.bias)
        weight = layer.weight.permute(0, 2, 3, 1) / steps[:, None, None, None]
        levels, scales, bias = _in_levels(weight, layer.bias / steps, given)
        shape = layer.stride, layer.padding, layer.dilation, layer.groups
        packed = torch.ops.onednn.qconv_prepack(
            levels.permute(0, 3, 1, 2).contiguous(), scales, 1.0, 0, *shape, None
        )
        zeros = torch.zeros(len(bias), dtype=torch.int64)
        output = (None, "relu") if wanted else (torch.float32, "none")
        self._operands = 1.0, 0, packed, scales, zeros, bias, *shape, 1.0, 0, *output, (), ""

    def __call__(self, maps: Tensor) -> Tensor:
        return torch.ops.onednn.qconv_pointwise(maps, *self._operands)


class Int8Block(nn.Module):
    """`seen` has what each of the block's linear layers was given."""

    def __init__(
        self, block: Block, seen: dict[nn.Module, Tensor], *, ends_in_floats: bool = False
    ) -> None:
        super().__init__()
        qkv, proj, fc1, fc2 = block.attn.qkv, block.attn.proj, block.mlp.fc1, block.mlp.fc2
        first, mixed, second = (Bytes.by_channel(seen[n], n.weight) for n in (qkv, proj, fc1))
        self.heads = block.attn.heads
        self.norm1, self.norm2 = _giving(block.norm1, first), _giving(block.norm2, second)
        # Attention takes a mean of the values, so they can be in the next layer's steps already.
        weight, bias, values = qkv.weight.clone(), qkv.bias.clone(), slice(-len(mixed.steps), None)
        weight[values] /= mixed.steps[:, None]
        bias[values] = (bias[values] - mixed.centre) / mixed.steps
        self.qkv, self.fc1 = Product(weight, bias, first), Product(fc1.weight, fc1.bias, second)
        self.proj = Product(*_scaled(proj, block.ls1.gamma), mixed)
        self.hidden = None if ends_in_floats else Bytes.after_gelu(seen[fc2])
        end = _scaled(fc2, block.ls2.gamma)
        self.fc2: Callable[[Tensor], Tensor] = (
            Product(*end, self.hidden).to_floats if self.hidden else lambda x: F.linear(x, *end)
        )

    def forward(self, tokens: Tensor, *, class_only: bool = False) -> Tensor:
        B, N, _ = tokens.shape
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
        qkv = self.qkv.to_floats(to_bytes(self.norm1(tokens.float())), dtype)
        q, k, v = qkv.view(B, N, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        if class_only:
            q, tokens = q[:, :, :1], tokens[:, :1]
        mixed = to_bytes(attend(q, k, v).float().add_(_MIDDLE + 0.5))
        stream = self.proj.to_floats(mixed).add_(tokens)
        hidden = self.fc1.through_gelu(to_bytes(self.norm2(stream)), self.hidden)
        return stream.add_(self.fc2(hidden))


def _giving(norm: nn.LayerNorm, wanted: Bytes) -> nn.LayerNorm:
    """A norm whose output is in `wanted`'s steps, plus the half that rounding down takes away."""
    norm = copy.deepcopy(norm)
    norm.weight.div_(wanted.steps)
    norm.bias.sub_(wanted.centre).div_(wanted.steps).add_(wanted.zero + 0.5)
    return norm


def _scaled(layer: nn.Linear, gamma: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weight and the bias of a branch's last layer, with its LayerScale in them."""
    scale = torch.ones_like(layer.bias) if gamma is None else gamma
    return layer.weight * scale[:, None], layer.bias * scale


def to_bytes(levels: Tensor) -> Tensor:
    """Rounded down. It changes `levels`."""
    return levels.clamp_(0, 255).to(torch.int16).to(torch.uint8)  # quicker than in one step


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

    The first one's last layer stays in floats: in DINOv2, it would lose as much as all the others.
    """
    chosen = nn.ModuleList()
    for block in blocks:
        exact, seen = _with_inputs(block, tokens)
        quick = Int8Block(cast(Block, block), seen, ends_in_floats=not chosen)
        chosen.append(quick if is_close(_pooled(quick(tokens)), _pooled(exact)) else block)
        tokens = exact
    return chosen


def error(rounded: Tensor, exact: Tensor) -> float:
    """How far rounding moves features [B, D], for how far they lie apart."""
    return float((rounded - exact).norm() / (exact - exact.mean(dim=0)).norm())


def is_close(rounded: Tensor, exact: Tensor) -> bool:
    """Whether a block bears integers, by its pooled outputs [B, D]."""
    return error(rounded, exact) < _MOST_BLOCK_ERROR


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

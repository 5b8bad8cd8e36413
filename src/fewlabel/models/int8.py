"""Linear layers in 8-bit integers, for encoders that take no gradient, on x86 CPUs."""

import copy

import torch
from torch import Tensor, nn

from fewlabel.models.encoder import Encoder

# Without VNNI, pairs of products are added in 16 bits, which whole bytes on both sides overflow.
_WEIGHT_LEVELS = 63
_ZERO = 128


class Int8Linear(nn.Module):
    """Each row of the weights and each token has its own scale, so no image affects another."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.scales = weight.abs().amax(dim=1).clamp(min=1e-12) / _WEIGHT_LEVELS
        levels = (weight / self.scales[:, None]).round().to(torch.int8)
        self.packed = torch.ops.onednn.qlinear_prepack(levels, None)
        self.zeros, self.bias = torch.zeros(len(weight), dtype=torch.int64), bias

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens.flatten(0, -2)
        steps = rows.abs().amax(dim=1, keepdim=True).clamp_(min=1e-12).div_(127)
        levels = torch.addcdiv(rows.new_tensor(_ZERO + 0.5), rows, steps).to(torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, _ZERO, self.packed, self.scales, self.zeros, None,
            1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        return torch.addcmul(self.bias, product, steps, out=product).view(*tokens.shape[:-1], -1)


@torch.no_grad()
def in_int8(encoder: Encoder) -> Encoder:
    encoder = copy.deepcopy(encoder)
    early = encoder.quantisable_blocks()
    for name, layer in list(early.named_modules()):
        if isinstance(layer, nn.Linear):
            early.set_submodule(name, Int8Linear(layer.weight, layer.bias))
    return encoder

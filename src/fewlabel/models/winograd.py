"""3x3 convolutions with a quarter of the multiplications (Lavin and Gray 2016, arXiv 1509.09308).

PyTorch's CPU kernels convolve directly. Here each 6x6 tile of the input gives 4x4 outputs through
36 matrix products. B images, H W pixels, T tiles, C and O channels in and out.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEWEST_CHANNELS = 128  # with fewer, the transforms cost more than the products save
_CHUNK_PIXELS = 2048  # few enough to stay in the cache, and enough to repay reading the filters
_FEWEST_PIXELS = 512


def _transforms() -> list[Tensor]:
    """For the tiles [36, 36], the filters [36, 9] and the outputs [16, 36], by Toom-Cook."""
    points = torch.tensor([0, 1, -1, 0.5, -2], dtype=torch.float64)  # and infinity

    def powers(count: int) -> Tensor:
        return torch.cat([torch.vander(points, count, increasing=True), torch.eye(count)[-1:]])

    along_one_axis = (powers(6).inverse().T, powers(3), powers(4).T)
    return [torch.kron(each.contiguous(), each.contiguous()).float() for each in along_one_axis]


_TILES, _FILTERS, _OUTPUTS = _transforms()


def _chunks(images: Tensor) -> Iterator[slice]:
    B, _, H, W = images.shape
    step = max(1, _CHUNK_PIXELS // (H * W))
    return (slice(start, start + step) for start in range(0, B, step))


def _transformed(images: Tensor, matrix: Tensor, *, border: int) -> Tensor:
    """Tiles of `images` [B, C, H, W], four pixels apart, through `matrix`: [36, T, C]."""
    (_, C, H, W), side = images.shape, 4 + 2 * border
    pixels = images.permute(0, 2, 3, 1)
    if border or H % 4 or W % 4:
        pixels = F.pad(pixels, (0, 0, border, border + -W % 4, border, border + -H % 4))
    tiles = pixels.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)
    return (matrix @ tiles.reshape(side * side, -1)).view(36, -1, C)


def _convolve(images: Tensor, weight: Tensor) -> Tensor:
    (B, C, H, W), width = images.shape, len(weight)
    filters = (_FILTERS @ weight.reshape(-1, 9).T).view(36, width, C).mT
    rows, columns = -(H // -4), -(W // -4)
    result = images.new_empty(B, rows, 4, columns, 4, width)
    for chunk in _chunks(images):
        products = _transformed(images[chunk], _TILES, border=1) @ filters
        outputs = (_OUTPUTS @ products.view(36, -1)).view(4, 4, -1, rows, columns, width)
        result[chunk] = outputs.permute(2, 3, 0, 4, 1, 5)
    return result.view(B, 4 * rows, -1, width)[:, :H, :W].contiguous().permute(0, 3, 1, 2)


class _Winograd(torch.autograd.Function):
    """It keeps only its input for the backward pass, as a plain convolution does."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(images, weight)
        return _convolve(images, weight).detach()  # not a view, so it may be changed in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        images, weight = context.saved_tensors
        of_images = of_weight = None
        if context.needs_input_grad[0]:
            of_images = _convolve(gradient, weight.flip(2, 3).transpose(0, 1))
        if context.needs_input_grad[1]:
            total = weight.new_zeros(36, *weight.shape[:2])
            for chunk in _chunks(images):
                of_products = _transformed(gradient[chunk], _OUTPUTS.T, border=0)
                total.baddbmm_(of_products.mT, _transformed(images[chunk], _TILES, border=1))
            of_weight = (total.view(36, -1).T @ _FILTERS).view(weight.shape)
        return of_images, of_weight


class _WinogradConv2d(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        # In bfloat16 the transforms would lose too much, and a GPU's library makes its own choice.
        plain = (
            images.is_cpu and images.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        )
        B, _, H, W = images.shape
        if plain and self.training and min(H, W) >= 4 and B * H * W >= _FEWEST_PIXELS:
            return _Winograd.apply(images, self.weight)
        return super().forward(images)


def use_winograd(network: nn.Module) -> None:
    """Replace the convolutions that it suits by ones that share their weights and names."""
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Conv2d and _suits(layer):
            sizes = layer.in_channels, layer.out_channels
            quick = _WinogradConv2d(*sizes, 3, padding=1, bias=False, device="meta")
            quick.weight = layer.weight
            network.set_submodule(name, quick)


def _suits(layer: nn.Conv2d) -> bool:
    return (
        layer.kernel_size == (3, 3)
        and layer.stride == layer.padding == layer.dilation == (1, 1)
        and (layer.groups, layer.padding_mode) == (1, "zeros")
        and layer.bias is None
        and min(layer.in_channels, layer.out_channels) >= _FEWEST_CHANNELS
    )

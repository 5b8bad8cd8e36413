"""A Vision Transformer with timm's parameter names that never computes a dropped patch.

B images, N tokens, D width, C H W image.
"""

import copy
import re
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.errors import InputError
from fewlabel.models.blocks import Block
from fewlabel.models.encoder import (
    LAST_PATCHES,
    PATCH_LAYERS,
    PATCHES,
    Architecture,
    Encoder,
    Layer,
    TimmModel,
    normed_tokens,
    spread_layers,
)
from fewlabel.models.int8 import quantised_blocks

# Width, depth and heads.
VIT_SIZES = {
    "mini": (128, 4, 4),
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
}
# Any of timm's plain ViTs will do for an export, since the arguments replace all its sizes.
_TIMM_NAME = "vit_small_patch16_224"


class ViTSpec(Architecture):
    kind: Literal["vit"] = "vit"
    patch_size: PositiveInt
    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    mlp_width: PositiveInt
    grid: PositiveInt  # patches along a side of the stored position embeddings
    channels: PositiveInt = 3
    layer_scale: bool = False
    registers: int = 0
    norm_eps: float = 1e-6
    antialias_positions: bool = False

    def build(self) -> "ViT":
        return ViT(self)

    def block(self) -> Block:
        sizes = self.width, self.heads, self.mlp_width
        return Block(*sizes, layer_scale=self.layer_scale, norm_eps=self.norm_eps)


def named_vit(name: str, image_size: int, channels: int) -> ViTSpec | None:
    """The architecture called `vit-SIZE/PATCH`, or None for any other name."""
    match = re.fullmatch(rf"vit-({'|'.join(VIT_SIZES)})/([1-9]\d*)", name)
    if not match:
        return None
    (width, depth, heads), patch_size = VIT_SIZES[match[1]], int(match[2])
    return ViTSpec(
        patch_size=patch_size,
        width=width,
        depth=depth,
        heads=heads,
        mlp_width=4 * width,
        grid=max(1, image_size // patch_size),
        channels=channels,
    )


def patchify(images: Tensor, size: int) -> Tensor:
    """Cut `images` [B, C, H, W] into rows [B, N, C * size * size]."""
    patches = images.unfold(2, size, size).unfold(3, size, size)  # [B, C, rows, columns, p, p]
    return patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


class PatchEmbed(nn.Module):
    def __init__(self, spec: ViTSpec) -> None:
        super().__init__()
        # Stored as a convolution, as in public weights, but applied to the kept patches alone.
        self.proj = nn.Conv2d(spec.channels, spec.width, spec.patch_size, spec.patch_size)

    def forward(self, images: Tensor, keep: Tensor | None) -> Tensor:
        patches = patchify(images, self.proj.kernel_size[0])
        if keep is not None:
            patches = patches.take_along_dim(keep[..., None], dim=1)
        return F.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class ViT(Encoder):
    finetuning_rate, finetuning_layer_decay = 1e-4, 0.75
    gives_patches = True
    _fixed_positions: Tensor | None = None

    def __init__(self, spec: ViTSpec) -> None:
        super().__init__()
        self.spec, self.width, self.patch_size = spec, spec.width, spec.patch_size
        self.channels = spec.channels

        def tokens(count: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(1, count, spec.width).normal_(std=0.02))

        self.patch_embed = PatchEmbed(spec)
        self.cls_token = tokens(1)
        self.reg_token = tokens(spec.registers) if spec.registers else None
        self.pos_embed = tokens(1 + spec.grid**2)
        self.blocks = nn.ModuleList(spec.block() for _ in range(spec.depth))
        self.norm = nn.LayerNorm(spec.width, eps=spec.norm_eps)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        return self.output(self.embed(images, keep))

    def embed(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        """The tokens [B, N, D] that enter the first block."""
        return self._sequence(self.patch_embed(images, keep), images, keep)

    def output(self, tokens: Tensor) -> Tensor:
        """The features [B, D], from the tokens that enter the first block."""
        *early, last = self.blocks
        for block in early:
            tokens = self._run(block, tokens)
        # Only the class token is read, so the last block needs no other query or MLP row.
        return self.norm(self._run(last, tokens, class_only=True)[:, 0])

    def tokens(
        self, images: Tensor, keep: Tensor | None = None, hide: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """The outputs [B, 1 + n, D] for the class token and each kept patch.

        `hide` gives patches [B, n] to replace, and the mask token [D] that replaces them.
        """
        patches = self.patch_embed(images, keep)
        if hide is not None:
            patches = torch.where(hide[0][..., None], hide[1], patches)
        tokens = self._sequence(patches, images, keep)
        for block in self.blocks:
            tokens = self._run(block, tokens)
        return self.norm(torch.cat([tokens[:, :1], tokens[:, 1 + self.spec.registers :]], dim=1))

    @property
    def layers(self) -> list[Layer]:
        """At five depths: the class token, and the mean and the deviation of the tokens.

        The last blocks are tuned to the objects in photos. Other images need the earlier ones.
        """
        return [
            layer
            for mean in spread_layers(self.spec.depth)
            for layer in (replace(mean, mean=False), mean, replace(mean, deviation=True))
        ]

    def forward_intermediates(self, images: Tensor) -> tuple[Tensor, dict[Layer, Tensor]]:
        return self.pool(self.block_outputs(images))

    def patches(self, images: Tensor) -> Tensor:
        depths = [layer.depth for layer in spread_layers(self.spec.depth)[:PATCH_LAYERS]]
        outputs, first = self.block_outputs(images, depths[-1]), 1 + self.spec.registers
        return torch.cat([normed_tokens(outputs[depth][:, first:]) for depth in depths], dim=2)

    def block_outputs(self, images: Tensor, blocks: int | None = None) -> list[Tensor]:
        """The tokens [B, N, D] before the first block, and after each."""
        outputs = [self.embed(images)]
        for block in [*self.blocks][:blocks]:
            outputs.append(self._run(block, outputs[-1]))
        return outputs

    def pool(self, outputs: list[Tensor]) -> tuple[Tensor, dict[Layer, Tensor]]:
        """The output and each of `layers`, from `block_outputs`."""
        found, by_depth = {}, []
        for mean in spread_layers(self.spec.depth):
            normed = normed_tokens(outputs[mean.depth])
            patches = normed[:, 1 + self.spec.registers :]
            variance = (patches - patches.mean(dim=1, keepdim=True)).square().mean(dim=1)
            found[replace(mean, mean=False)], found[mean] = normed[:, 0], normed.mean(dim=1)
            found[replace(mean, deviation=True)] = (variance + 1e-12).sqrt()
            by_depth.append(patches)
        found[PATCHES] = torch.cat(by_depth[:PATCH_LAYERS], dim=2)
        found[LAST_PATCHES] = by_depth[-1]
        return self.norm(outputs[-1][:, 0]), found

    def _sequence(self, patches: Tensor, images: Tensor, keep: Tensor | None) -> Tensor:
        B, _, H, W = images.shape
        positions = self.positions(H // self.patch_size, W // self.patch_size)
        if keep is not None:
            positions = F.embedding(keep, positions)
        prefix = [self.cls_token + self.pos_embed[:, :1]]
        if self.reg_token is not None:
            prefix.append(self.reg_token)
        expanded = (token.expand(B, -1, -1) for token in prefix)
        return torch.cat([*expanded, patches + positions], dim=1)

    def positions(self, rows: int, columns: int) -> Tensor:
        """The patches' position embeddings [rows * columns, D], resized bicubically."""
        if self._fixed_positions is not None:
            return self._fixed_positions
        stored, grid = self.pos_embed[0, 1:], self.spec.grid
        if (rows, columns) == (grid, grid):
            return stored
        resized = F.interpolate(
            stored.view(1, grid, grid, -1).permute(0, 3, 1, 2),
            size=(rows, columns),
            mode="bicubic",
            antialias=self.spec.antialias_positions,
        )
        return resized[0].flatten(1).T

    def mask_grid(self, image_size: int) -> int:
        return image_size // self.patch_size

    def stages(self) -> list[list[nn.Parameter]]:
        stem = [*self.parameters(recurse=False), *self.patch_embed.parameters()]
        return [stem, *(list(block.parameters()) for block in self.blocks)]

    def drop_paths(self, rate: float) -> None:
        for depth, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            block.ls1.drop = block.ls2.drop = rate * depth / max(1, len(self.blocks) - 1)

    def heat_layers(self) -> list[nn.Module]:
        # An earlier release's last block may read the class token alone. Then the one before tells.
        return [block.get_submodule("norm1") for block in self.blocks[-2:]]

    def in_int8(self, pictures: Tensor) -> "ViT":
        return self.with_blocks(quantised_blocks(self.blocks, self.embed(pictures)))

    def with_blocks(self, blocks: nn.ModuleList) -> "ViT":
        """A copy with other blocks, which shares all its other weights with this one."""
        other = copy.copy(self)
        other._modules = self._modules | {"blocks": blocks}
        return other

    def at_fixed_size(self, height: int, width: int | None = None) -> "ViT":
        rows, columns = height // self.patch_size, (width or height) // self.patch_size
        positions = self.positions(rows, columns).detach()
        if rows != columns:  # the stored embeddings are always a square
            fixed = copy.copy(self)
            fixed._fixed_positions = positions
            return fixed.eval()
        stored = torch.cat([self.pos_embed[0, :1].detach(), positions])[None]
        fixed = ViT(self.spec.model_copy(update={"grid": rows}))
        fixed.load_state_dict(self.state_dict() | {"pos_embed": stored})
        return fixed.eval()

    def to_timm(self, image_size: int) -> TimmModel:
        spec, weights = self.spec, self.at_fixed_size(image_size).state_dict()
        if spec.norm_eps != 1e-6:
            raise InputError(
                "A timm config cannot state this ViT's norm. Use --format transformers or onnx."
            )
        # Registers have no position, and timm can leave out theirs only with the class token's.
        weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]
        arguments = {
            "img_size": image_size,
            "patch_size": spec.patch_size,
            "embed_dim": spec.width,
            "depth": spec.depth,
            "num_heads": spec.heads,
            "mlp_ratio": spec.mlp_width / spec.width,
            "init_values": 1.0 if spec.layer_scale else None,
            "reg_tokens": spec.registers,
            "no_embed_class": True,
        }
        return TimmModel(_TIMM_NAME, arguments, weights)


def require_vit(encoder: Encoder, refusal: str) -> ViT:
    """The encoder, for work on a ViT's own tokens or weights. Other kinds raise `refusal`."""
    if not isinstance(encoder, ViT):
        raise InputError(refusal)
    return encoder

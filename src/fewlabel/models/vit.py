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
from fewlabel.models.blocks import Attention
from fewlabel.models.encoder import Architecture, Encoder, Layer, TimmModel, spread_layers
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


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(tokens)))


class Residual(nn.Module):
    """Adds a branch to the stream, through LayerScale if the model has it."""

    drop = 0.0  # the chance, in training, that an image goes without the branch

    def __init__(self, spec: ViTSpec) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(spec.width)) if spec.layer_scale else None

    def forward(self, stream: Tensor, branch: Tensor) -> Tensor:
        if self.drop:
            branch = branch * F.dropout(
                torch.ones_like(branch[:, :1, :1]), self.drop, self.training
            )
        return stream + branch if self.gamma is None else stream.addcmul(branch, self.gamma)


class Block(nn.Module):
    def __init__(self, spec: ViTSpec) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(spec.width, eps=spec.norm_eps)
        self.attn = Attention(spec.width, spec.heads)
        self.ls1 = Residual(spec)
        self.norm2 = nn.LayerNorm(spec.width, eps=spec.norm_eps)
        self.mlp = Mlp(spec.width, spec.mlp_width)
        self.ls2 = Residual(spec)

    def forward(self, tokens: Tensor, *, class_only: bool = False) -> Tensor:
        attended = self.attn(self.norm1(tokens), class_only=class_only)
        tokens = self.ls1(tokens[:, :1] if class_only else tokens, attended)
        return self.ls2(tokens, self.mlp(self.norm2(tokens)))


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
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.depth))
        self.norm = nn.LayerNorm(spec.width, eps=spec.norm_eps)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        tokens = self._sequence(self.patch_embed(images, keep), images, keep)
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
        tokens = self._sequence(self.patch_embed(images, None), images, None)
        layers, found = self.layers, {}
        for depth, block in enumerate(self.blocks, start=1):
            tokens = self._run(block, tokens)
            if (mean := Layer(depth, mean=True)) in layers:
                normed = F.layer_norm(tokens.float(), tokens.shape[-1:])
                patches = normed[:, 1 + self.spec.registers :]
                variance = (patches - patches.mean(dim=1, keepdim=True)).square().mean(dim=1)
                found[replace(mean, mean=False)], found[mean] = normed[:, 0], normed.mean(dim=1)
                found[replace(mean, deviation=True)] = (variance + 1e-12).sqrt()
        return self.norm(tokens[:, 0]), found

    def pooled_tokens(self, images: Tensor, depth: int) -> Tensor:
        """The class token and the mean token [B, 2, D] after the first `depth` blocks."""
        tokens = self._sequence(self.patch_embed(images, None), images, None)
        for block in self.blocks[:depth]:
            tokens = block(tokens)
        return torch.stack([tokens[:, 0], _mean_token(tokens)], dim=1).float()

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
        # A learnt last block may read the class token alone, and then the one before it tells.
        return [block.get_submodule("norm1") for block in self.blocks[-2:]]

    def sum_by_cell(self, values: Tensor) -> Tensor:
        patches = values[0, 1 + self.spec.registers :].sum(dim=1)
        return patches.view(-1, round(len(patches) ** 0.5))

    def in_int8(self, pictures: Tensor) -> "ViT":
        tokens = self._sequence(self.patch_embed(pictures, None), pictures, None)
        quick = copy.copy(self)  # which shares the weights that stay as they are
        quick._modules = self._modules | {"blocks": quantised_blocks(self.blocks, tokens)}
        return quick

    def at_fixed_size(self, image_size: int) -> "ViT":
        grid = self.mask_grid(image_size)
        positions = torch.cat([self.pos_embed[0, :1], self.positions(grid, grid)])[None].detach()
        fixed = ViT(self.spec.model_copy(update={"grid": grid}))
        fixed.load_state_dict(self.state_dict() | {"pos_embed": positions})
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

    def require_vit(self, refusal: str) -> "ViT":
        return self


def _mean_token(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:]).mean(dim=1)

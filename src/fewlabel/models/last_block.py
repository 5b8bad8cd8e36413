"""A new last block for a frozen ViT, which can learn from features that were computed once.

It reads one vector for each image: the class token, or the mean of the tokens, after some block.
That is whitened and goes through one hidden layer. Once trained it is written out as an ordinary
transformer block, so the model stays a plain ViT. N images, D width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewlabel.losses.numerics import eigenpairs
from fewlabel.models.encoder import Encoder, Layer, Weights
from fewlabel.models.vit import Block, ViT, ViTSpec

_GRID = 8
_KEPT_DIRECTIONS = 128
_RIDGE = 0.03  # of the mean variance between views, so that no direction is trusted without limit
_ENOUGH_VIEWS = 20_000
_BRANCH_GAIN = 50  # how far a branch outweighs the residual stream, which it is to replace


class LastBlock(Encoder):
    """Its inputs are whitened vectors [B, n], and its mask hides groups of their entries."""

    patch_size = 1

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.channels, self.width = inputs, width
        self.layer, self.norm = nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width)

    def forward(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        if keep is not None:
            visible = images.new_zeros(len(images), _GRID**2).scatter_(1, keep, 1.0)
            images = images * visible.repeat(1, 1 + self.channels // _GRID**2)[:, : self.channels]
        return F.gelu(self.norm(self.layer(images)))

    @torch.no_grad()
    def as_linear(self) -> Weights:
        """The weight and bias of its linear layer with the batch norm folded in."""
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        weight, bias = gain[:, None] * self.layer.weight, norm.bias - gain * norm.running_mean
        return {"weight": weight.cpu(), "bias": bias.cpu()}

    def mask_grid(self, image_size: int) -> int:
        return _GRID

    def stages(self) -> list[list[nn.Parameter]]:
        return [list(self.parameters())]


def last_block_layers(vit: ViT) -> list[Layer]:
    """Where a last block may read: the last class token, or a mean token before the end."""
    depth = vit.spec.depth
    middle = {max(1, round(depth * share)) for share in (1 / 2, 2 / 3, 5 / 6)}
    return [Layer(depth, mean=False), *(Layer(each, mean=True) for each in sorted(middle))]


class Whitener:
    """Makes the block's inputs from pooled tokens. It is fitted on V views' [V, N, 2, D]."""

    def __init__(self, layer: Layer, tokens: Tensor) -> None:
        self.layer, tokens = layer, tokens[:, : _ENOUGH_VIEWS // len(tokens)]
        classes, means = tokens.flatten(0, 1).unbind(1)
        self.centre, self.spread = means.mean(dim=0), _spread(means)
        self.gain = _BRANCH_GAIN * float(classes.square().mean().sqrt()) * layer.mean
        stream = self._stream(tokens)
        self.magnitude = float(stream.square().mean().sqrt())
        normed = F.layer_norm(stream, stream.shape[-1:])
        self.shift, self.scale = normed.mean(dim=(0, 1)), _spread(normed.flatten(0, 1))
        self.whitening = _whitening((normed - self.shift) / self.scale)

    def __call__(self, tokens: Tensor) -> Tensor:
        normed = F.layer_norm(self._stream(tokens), tokens.shape[-1:])
        return (normed - self.shift) / self.scale @ self.whitening

    def _stream(self, tokens: Tensor) -> Tensor:
        """The class token after the new block's attention."""
        return tokens[..., 0, :] + self.gain * (tokens[..., 1, :] - self.centre) / self.spread


def _spread(vectors: Tensor) -> Tensor:
    deviations = vectors.std(dim=0)
    return deviations.clamp(min=1e-6 + 0.01 * float(deviations.mean()))


def _whitening(views: Tensor) -> Tensor:
    """The directions [D, n] that vary most between images for how much they vary between views.

    This is linear discriminant analysis with each image as a class.
    """
    V, N, _ = views.shape
    every, deviations = (
        views.flatten(0, 1).double(),
        (views - views.mean(dim=0)).flatten(0, 1).double(),
    )
    between_views, overall = deviations.T @ deviations / (N * (V - 1)), every.T @ every / (N * V)
    values, vectors = eigenpairs(between_views)
    # With hardly more views than directions, most of these variances are not known to be small.
    ridge = max(_RIDGE, (len(values) / (N * (V - 1))) ** 2) * values.mean() + 1e-6
    evened = vectors / (values.clamp(min=0) + ridge).sqrt()
    _, directions = eigenpairs(evened.T @ overall @ evened)
    return (evened @ directions[:, -_KEPT_DIRECTIONS:]).float()


@torch.no_grad()
def with_last_block(start: ViT, whitener: Whitener, learnt: LastBlock) -> tuple[ViTSpec, ViT]:
    """The blocks of `start` up to the layer that is read, and then one that computes `learnt`."""
    depth, D = whitener.layer.depth, start.width
    spec = start.spec.model_copy(update={"depth": depth + 1})
    model, weights = ViT(spec), start.state_dict()
    own = (f"blocks.{depth}.", "norm.")
    model.load_state_dict({n: w for n, w in weights.items() if not n.startswith(own)}, strict=False)
    block, hidden = model.blocks[depth], learnt.as_linear()
    assert isinstance(block, Block)
    for linear in (block.attn.qkv, block.attn.proj, block.mlp.fc1, block.mlp.fc2):
        linear.weight.zero_()
        linear.bias.zero_()
    # With no queries or keys, attention is the mean. The norms do the centring, since they stay in
    # float32 when the products are in bfloat16.
    block.norm1.weight.copy_(1 / whitener.spread)
    block.norm1.bias.copy_(-whitener.centre / whitener.spread)
    block.attn.qkv.weight[2 * D :] = torch.eye(D)
    block.attn.proj.weight.copy_(whitener.gain * torch.eye(D))
    block.norm2.weight.copy_(1 / whitener.scale)
    block.norm2.bias.copy_(-whitener.shift / whitener.scale)
    block.mlp.fc1.weight[:D] = hidden["weight"] @ whitener.whitening.T
    block.mlp.fc1.bias[:D] = hidden["bias"]
    block.mlp.fc2.weight[:, :D] = 2 * _BRANCH_GAIN * whitener.magnitude * torch.eye(D)
    return spec, model

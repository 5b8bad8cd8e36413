"""A transformer's block, and its parts. B images, N tokens, D width."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From each head's queries, keys and values [B, heads, N, D / heads] to [B, N, D]."""
    if q.device.type == "cpu" and q.dtype == torch.bfloat16:
        # The fused CPU kernel is the slower one in bfloat16, most of all backwards.
        scores = (q * q.shape[-1] ** -0.5) @ k.contiguous().mT
        mixed = scores.softmax(dim=-1) @ v
    else:
        mixed = F.scaled_dot_product_attention(q, k, v)
    return mixed.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor, *, class_only: bool) -> Tensor:
        B, N, D = tokens.shape
        if class_only:
            weight, bias = self.qkv.weight, self.qkv.bias
            q = F.linear(tokens[:, 0], weight[:D], bias[:D]).view(B, self.heads, 1, -1)
            kv = F.linear(tokens, weight[D:], bias[D:])
            k, v = kv.view(B, N, 2, self.heads, -1).permute(2, 0, 3, 1, 4)
        else:
            q, k, v = self.qkv(tokens).view(B, N, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        return self.proj(attend(q, k, v))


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

    def __init__(self, width: int, layer_scale: bool) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width)) if layer_scale else None

    def forward(self, stream: Tensor, branch: Tensor) -> Tensor:
        if self.drop:
            branch = branch * F.dropout(
                torch.ones_like(branch[:, :1, :1]), self.drop, self.training
            )
        return stream + branch if self.gamma is None else stream.addcmul(branch, self.gamma)


class Block(nn.Module):
    def __init__(
        self, width: int, heads: int, mlp_width: int, *, layer_scale: bool, norm_eps: float
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=norm_eps)
        self.attn = Attention(width, heads)
        self.ls1 = Residual(width, layer_scale)
        self.norm2 = nn.LayerNorm(width, eps=norm_eps)
        self.mlp = Mlp(width, mlp_width)
        self.ls2 = Residual(width, layer_scale)

    def forward(self, tokens: Tensor, *, class_only: bool = False) -> Tensor:
        attended = self.attn(self.norm1(tokens), class_only=class_only)
        tokens = self.ls1(tokens[:, :1] if class_only else tokens, attended)
        return self.ls2(tokens, self.mlp(self.norm2(tokens)))

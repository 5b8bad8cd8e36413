"""Multi-head self-attention. B images, N tokens, D width."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From each head's queries, keys and values [B, heads, N, D / heads] to [B, N, D]."""
    if q.device.type == "cpu" and q.dtype == torch.bfloat16:
        # The fused CPU kernel is the slower one in bfloat16, most of all backwards.
        mixed = (q @ k.mT).mul_(q.shape[-1] ** -0.5).softmax(dim=-1) @ v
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

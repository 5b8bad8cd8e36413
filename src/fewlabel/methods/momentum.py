"""Networks that follow others by an exponential moving average."""

import copy
from typing import TypeVar

import torch
from torch import nn

Network = TypeVar("Network", bound=nn.Module)


def follower(network: Network) -> Network:
    """A copy that takes no gradient."""
    # The average of a frozen weight is that weight, so both networks share one copy.
    shared = {id(weight): weight for weight in network.parameters() if not weight.requires_grad}
    return copy.deepcopy(network, shared).requires_grad_(False)


@torch.no_grad()
def follow(*pairs: tuple[nn.Module, nn.Module], momentum: float) -> None:
    """In each pair, move the follower's weights towards those of its leader."""
    moving = [
        (behind, ahead)
        for follower, leader in pairs
        for behind, ahead in zip(follower.parameters(), leader.parameters(), strict=True)
        if ahead.requires_grad
    ]
    torch._foreach_lerp_([pair[0] for pair in moving], [pair[1] for pair in moving], 1 - momentum)

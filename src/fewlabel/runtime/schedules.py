"""Values that change over a run, as functions of its progress from 0 to 1."""

import math


def linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def warmup_cosine(
    start: float, peak: float, end: float, progress: float, *, warmup: float
) -> float:
    """Rise linearly until `warmup`, then fall along half a cosine."""
    if progress < warmup:
        return linear(start, peak, progress / warmup)
    return cosine(peak, end, (progress - warmup) / (1 - warmup))

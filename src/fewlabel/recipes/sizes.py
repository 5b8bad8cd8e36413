"""Rules for image and batch sizes. They look at pixels and hardware, never at a data set's name."""

import math

from fewlabel.models.bundle import Bundle

SMALLEST_BATCH = 16  # that is chosen without being asked for
_DETAIL_PIXELS = 112  # photos lose what tells their classes apart below this
_SCRATCH_DETAIL_PIXELS = 64  # a network trained in minutes does not get as far as finer detail
_SCRATCH_LARGEST = 224
_FEWEST_PATCHES, _FEWEST_ADAPTING_PATCHES = 4, 5  # along a side
_CONVNET_STRIDE = 16  # stands in for the patch size of a backbone that has none
_GROWTH = 1.4  # between one size and the next: twice the cost
_ENOUGH_STEPS = 150
_BATCH_PIXELS = 16 * 224**2  # with a small ViT, a training step of this many fits in 2 GB


def size_ladder(start: Bundle, short_edge: int) -> list[int]:
    """Sizes worth using with pretrained weights: from the least that keeps detail to their own."""
    if start.encoder.has_one_size:
        return [start.image_size]
    patch = start.encoder.patch_size if start.encoder.patch_size > 1 else _CONVNET_STRIDE
    visible = short_edge * start.preprocessing.crop_fraction
    smallest = max(_FEWEST_PATCHES * patch, min(visible, _DETAIL_PIXELS))
    return _ladder(smallest, start.image_size, patch)


def adapting_ladder(start: Bundle) -> list[int]:
    """Sizes for a copy that learns beside the frozen weights. Those keep the fine detail."""
    if start.encoder.has_one_size:
        return [start.image_size]
    patch = start.encoder.patch_size if start.encoder.patch_size > 1 else _CONVNET_STRIDE
    return _ladder(_FEWEST_ADAPTING_PATCHES * patch, start.image_size, patch)


def scratch_ladder(patch_size: int, short_edge: int) -> list[int]:
    """Sizes worth training new weights at. A random crop spans about half an image's edge."""
    patch = patch_size if patch_size > 1 else 8
    least = _FEWEST_PATCHES * patch_size if patch_size > 1 else 16
    smallest = max(least, min(max(short_edge / 2, 32), short_edge, _SCRATCH_DETAIL_PIXELS))
    largest = max(smallest, min(short_edge, _SCRATCH_LARGEST))
    return _ladder(smallest, round(largest / patch) * patch, patch)


def _ladder(smallest: float, largest: int, patch: int) -> list[int]:
    """Multiples of `patch` from about `smallest`, then `largest` itself."""
    sizes, size = [], round(smallest / patch) * patch
    while size * math.sqrt(_GROWTH) < largest:
        sizes.append(size)
        size = max(size + patch, round(size * _GROWTH / patch) * patch)
    return [*sizes, largest]


def choose_batch_size(
    *, gpu_bytes: int, image_size: int, image_count: int, images_to_see: float
) -> int:
    """The device's usual batch, halved while it would leave too few steps or batches an epoch."""
    size, pixels = 64, _BATCH_PIXELS
    if gpu_bytes:
        size, pixels = 256, _BATCH_PIXELS * gpu_bytes // (2 << 30)
    limit = min(image_count / 4, images_to_see / _ENOUGH_STEPS, pixels / image_size**2)
    while size > max(limit, SMALLEST_BATCH):
        size //= 2
    return size

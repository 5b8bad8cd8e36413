"""Reading images a chunk at a time, for as long as a budget allows."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fewlabel.data.images.decode import none_readable
from fewlabel.data.images.origins import Images
from fewlabel.features.extract import Features, inference_batch_size
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import Bundle
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import current_group
from fewlabel.runtime.progress import track, without_progress

Work = TypeVar("Work")
# From how many items are done and the seconds that the latest took each, the seconds left.
Clock = Callable[[int, float], float]

_BATCHES_ON_A_CPU, _BATCHES_ON_A_GPU = 4, 16  # in a chunk: about a second's work


def chunk_size(bundle: Bundle, hardware: Hardware) -> int:
    batches = _BATCHES_ON_A_CPU if hardware.device.type == "cpu" else _BATCHES_ON_A_GPU
    return batches * inference_batch_size(bundle.image_size, hardware) * current_group().size


def in_chunks(
    work: Sequence[Work], size: int, clock: Clock, *, least: int, title: str
) -> Iterator[Sequence[Work]]:
    """Chunks of `work` in order, while the next would end in time or fewer than `least` are done.

    The caller works on each before it asks for the next, so the pace follows the machine's load.
    """
    with track(title) as update:
        for start in range(0, len(work), size):
            chunk, began = work[start : start + size], time.monotonic()
            with without_progress():
                yield chunk
            done, seconds = start + len(chunk), time.monotonic() - began + 1e-9
            left = clock(done, seconds / len(chunk))
            reachable = done + max(left, 0) / seconds * len(chunk)
            update(done, int(min(len(work), max(reachable, least))))
            if current_group().from_first(done >= least and left < seconds / 2):
                return


def read_until(
    store: FeatureStore,
    bundle: Bundle,
    images: Images,
    deadline: float,
    *,
    least: int = 1,
    may_be_empty: bool = False,
) -> Features:
    """The features of the first images: as many as can be read by the monotonic `deadline`."""
    parts: list[Features] = []

    def seconds_left(done: int, seconds_each: float) -> float:
        return deadline - time.monotonic() if any(part.names for part in parts) else float("inf")

    size = chunk_size(bundle, store.hardware)
    for chunk in in_chunks([*images.items()], size, seconds_left, least=least, title="Reading"):
        parts.append(store.read(bundle, dict(chunk), may_be_empty=True))
    if not (may_be_empty or any(part.names for part in parts)):
        raise none_readable(images, store.skipped)
    return Features.joined(parts)

"""Features of image files: the one path that fitting, evaluation and prediction all take."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from fewlabel.data.images.decode import (
    Decoded,
    decode_centre,
    decode_each,
    decoded_or_reason,
    none_readable,
)
from fewlabel.data.images.origins import Images, Origin
from fewlabel.errors import InputError
from fewlabel.models.bundle import Bundle
from fewlabel.models.encoder import Encoder
from fewlabel.models.int8 import in_int8
from fewlabel.models.preprocessing import to_unit_range
from fewlabel.runtime.crew import copied
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import ProcessGroup
from fewlabel.runtime.progress import track

# On a CPU a batch's activations should stay near the cache; a GPU wants to be filled.
_CPU_BATCH_PIXELS = 6 * 224**2
_GPU_BATCH_PIXELS = 128 * 224**2


@dataclass(frozen=True)
class Features:
    names: list[str]
    features: Tensor  # [N, D], float32 on the CPU


def embed_images(
    bundle: Bundle,
    images: Images,
    hardware: Hardware,
    skipped: dict[str, str],
    *,
    deadline: float = float("inf"),
    may_be_empty: bool = False,
) -> Features:
    """Embed the readable images in order, ending early once the monotonic `deadline` passes."""
    with copied((bundle, images, hardware)) as copies:
        shares, failures = zip(
            *copies.collect(_embed_share, deadline - time.monotonic()), strict=True
        )
    for rank, failed in enumerate(failures):
        for name, reason in failed.items():
            if rank and isinstance(decoded_or_reason(_decoder(bundle), images[name]), Decoded):
                raise InputError(
                    f"Process {rank} cannot read {images[name]}, though the first can: {reason}. "
                    "Put the images at the same path on every machine."
                )
        skipped.update(failed)
    rows = {name: row for row, name in enumerate(chain(*(share.names for share in shares)))}
    if not (rows or may_be_empty):
        raise none_readable(images, skipped)
    if len(shares) == 1:
        return shares[0]
    names = [name for name in images if name in rows]
    return Features(
        names, torch.cat([share.features for share in shares])[[rows[n] for n in names]]
    )


@torch.no_grad()
def _embed_share(
    work: tuple[Bundle, Images, Hardware], seconds: float, processes: ProcessGroup
) -> tuple[Features, dict[str, str]]:
    """The images are dealt out in turn, so none is embedded twice and a first part stays even."""
    (bundle, every, hardware), began = work, time.monotonic()
    images, skipped = (
        dict(islice(every.items(), processes.rank, None, processes.size)),
        dict[str, str](),
    )
    encoder = _ready(bundle, hardware)
    names: list[str] = []
    features = torch.empty(len(images), encoder.width)
    with track("Embedding") as update:
        for batch, inputs in centre_crops(bundle, images, hardware, skipped):
            with hardware.autocast():
                features[len(names) : len(names) + len(batch)] = encoder(inputs)
            names += batch
            spent = time.monotonic() - began
            in_time = len(names) * seconds / (spent + 1e-6)
            update(len(names), int(min(len(images), max(in_time, len(names)))))
            if spent > seconds:
                break
    return Features(names, features[: len(names)]), skipped


def centre_crops(
    bundle: Bundle, images: Images, hardware: Hardware, skipped: dict[str, str]
) -> Iterator[tuple[list[str], Tensor]]:
    """Batches of the readable images' names, and their centres as the encoder takes them."""
    stream = decode_each(images, _decoder(bundle), skipped)
    while batch := dict(islice(stream, inference_batch_size(bundle.image_size, hardware))):
        pixels = torch.from_numpy(np.stack([decoded.pixels for decoded in batch.values()]))
        yield list(batch), bundle.preprocessing.normalise(to_unit_range(pixels, hardware.device))


def _ready(bundle: Bundle, hardware: Hardware) -> Encoder:
    encoder = bundle.encoder.to(hardware.device).eval()
    return in_int8(encoder) if hardware.int8 else encoder


def _decoder(bundle: Bundle) -> Callable[[Origin], Decoded]:
    fraction = bundle.preprocessing.crop_fraction
    return partial(
        decode_centre, side=bundle.image_size, crop_fraction=fraction, bands=bundle.bands
    )


@torch.no_grad()
def seconds_per_image(bundle: Bundle, hardware: Hardware) -> float:
    """Time the encoder alone: the quickest of three batches, the first of which warms it up."""
    encoder, size = _ready(bundle, hardware), bundle.image_size
    inputs = torch.ones(
        inference_batch_size(size, hardware), encoder.channels, size, size, device=hardware.device
    )
    timings = []
    for _ in range(3):
        began = time.monotonic()
        with hardware.autocast():
            encoder(inputs)
        hardware.synchronize()
        timings.append(time.monotonic() - began)
    return min(timings) / len(inputs)


def inference_batch_size(image_size: int, hardware: Hardware) -> int:
    pixels = _CPU_BATCH_PIXELS if hardware.device.type == "cpu" else _GPU_BATCH_PIXELS
    return min(max(1, pixels // image_size**2), 256)

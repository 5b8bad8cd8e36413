"""Running an encoder over images: the one path that fitting, evaluation and prediction all take."""

import math
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fewlabel.augment.views import Augmentation, ViewSpec, draw_views
from fewlabel.data.images import decode
from fewlabel.data.images.origins import Embedding, Images, Origin
from fewlabel.errors import InputError, is_out_of_memory
from fewlabel.features.quantised import in_int8
from fewlabel.models.bundle import Bundle
from fewlabel.models.encoder import Encoder
from fewlabel.models.preprocessing import to_unit_range
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import current_group
from fewlabel.runtime.progress import track

# On a CPU a batch's activations should stay near the cache; a GPU wants to be filled.
_CPU_BATCH_PIXELS = 6 * 224**2
_GPU_BATCH_PIXELS = 128 * 224**2
_EXCHANGE_EVERY = 512  # images of each process

_DRAWS = 4096  # augmentations, of which an image's name picks one


@dataclass(frozen=True)
class Features:
    names: list[str]
    features: Tensor  # [N, D], float32 on the CPU

    @classmethod
    def joined(cls, parts: Iterable["Features"]) -> "Features":
        filled = [part for part in parts if part.names]
        names = [name for part in filled for name in part.names]
        return cls(names, torch.cat([part.features for part in filled] or [torch.empty(0, 0)]))

    def by_name(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.features, strict=True))


@dataclass(frozen=True)
class Views:
    """One augmented view of each image. It depends on the image's name, and on no other image."""

    augmentation: Augmentation
    side: int  # that the images are decoded at
    seed: int
    number: int = 0  # tells an image's several views apart

    def describe(self, name: str) -> str:
        return f"{self!r} {_draw_of(name)}"

    def render(self, names: list[str], images: Tensor, bundle: Bundle) -> Tensor:
        """The views [B, C, S, S] of `images` [B, C, side, side], both in 0..1."""
        seed = int(np.random.SeedSequence([self.seed, 2, self.number]).generate_state(1)[0])
        spec = ViewSpec(bundle.image_size, self.augmentation)
        (draw,) = draw_views([spec], _DRAWS, torch.Generator().manual_seed(seed))
        chosen, shapes = torch.tensor([*map(_draw_of, names)]), torch.full((len(names), 2), 256)
        return draw.render(images, shapes, chosen, are_colours=bundle.bands.are_colours)


def _draw_of(name: str) -> int:
    return zlib.crc32(os.fsencode(name)) % _DRAWS


def embed_images(
    bundle: Bundle, images: Images, hardware: Hardware, skipped: dict[str, str]
) -> Features:
    """The encoder's output for the readable images, in order. Nothing is stored."""
    chunks = extract(bundle, images, hardware, skipped)
    if not (rows := {name: row for chunk in chunks for name, row in chunk.items()}):
        raise decode.none_readable(images, skipped)
    names = [name for name in images if name in rows]
    return Features(names, torch.stack([rows[name] for name in names]))


def extract(
    bundle: Bundle,
    images: Images,
    hardware: Hardware,
    skipped: dict[str, str],
    views: Views | None = None,
) -> Iterator[dict[str, Tensor]]:
    """Chunks of features [D], by image. The images are dealt out among the processes in turn."""
    processes, failed = current_group(), dict[str, str]()
    own = dict(islice(images.items(), processes.rank, None, processes.size))
    batches = _encode(bundle, own, hardware, failed, views)
    count = math.ceil(_EXCHANGE_EVERY / inference_batch_size(bundle.image_size, hardware))
    while any(shares := processes.gather(list(islice(batches, count)))):
        yield {n: row for share in shares for batch in share for n, row in batch.by_name().items()}
    for rank, reasons in enumerate(processes.gather(failed)):
        if rank and not processes.rank:
            _require_unreadable_here_too(bundle, images, reasons, rank)
        skipped.update(reasons)


@torch.no_grad()
def _encode(
    bundle: Bundle, images: Images, hardware: Hardware, skipped: dict[str, str], views: Views | None
) -> Iterator[Features]:
    encoder, done = prepared_encoder(bundle, hardware), 0
    with track("Reading") as update:
        for names, pixels in encoder_inputs(bundle, images, hardware, skipped, views):
            yield Features(names, _finite_features(encoder, pixels, hardware))
            done += len(names)
            update(done, len(images))


def _finite_features(encoder: Encoder, pixels: Tensor, hardware: Hardware) -> Tensor:
    """A batch that overflows in half precision is computed again in float32."""
    for precision in (hardware, replace(hardware, bfloat16=False, float16=False)):
        with precision.autocast():
            features = _within_memory(encoder, pixels)
        if features.isfinite().all():
            return features
    raise InputError(
        "The encoder gives features that are not numbers, so its weights are damaged. "
        "Use another model, or a fresh copy of this one."
    )


def _within_memory(encoder: Encoder, pixels: Tensor) -> Tensor:
    """A batch that does not fit in memory is taken in halves."""
    try:
        return encoder(pixels).float().cpu()
    except (RuntimeError, MemoryError) as error:
        if len(pixels) == 1 or not is_out_of_memory(error):
            raise
    return torch.cat([_within_memory(encoder, half) for half in pixels.chunk(2)])


def _require_unreadable_here_too(
    bundle: Bundle, images: Images, reasons: dict[str, str], rank: int
) -> None:
    for name, reason in reasons.items():
        if isinstance(decode.decoded_or_reason(_decoder(bundle), images[name]), decode.Decoded):
            raise InputError(
                f"Process {rank} cannot read {images[name]}, though the first can: {reason}. "
                "Put the images at the same path on every machine."
            )


def encoder_inputs(
    bundle: Bundle,
    images: Images,
    hardware: Hardware,
    skipped: dict[str, str],
    views: Views | None = None,
) -> Iterator[tuple[list[str], Tensor]]:
    """Batches of the readable images' names and the squares that the encoder takes."""
    count = inference_batch_size(bundle.image_size, hardware)
    if bundle.encoder.takes_embeddings:
        rows = (
            (name, each.image()) for name, each in images.items() if isinstance(each, Embedding)
        )
        while vectors := dict(islice(rows, count)):
            yield list(vectors), torch.from_numpy(np.stack([*vectors.values()]))[..., None, None]
        return
    for names, pixels in decoded_squares(bundle, images, skipped, count, views):
        scaled = to_unit_range(torch.from_numpy(pixels), hardware.device)
        yield (
            names,
            bundle.preprocessing.normalise(
                views.render(names, scaled, bundle) if views else scaled
            ),
        )


def decoded_squares(
    bundle: Bundle,
    images: Images,
    skipped: dict[str, str],
    count: int = 64,
    views: Views | None = None,
) -> Iterator[tuple[list[str], decode.Pixels]]:
    """Batches of the readable images' names and pixels [B, S, S, C], in the model's framing."""
    stream = decode.decode_each(images, _decoder(bundle, views), skipped, count)
    while batch := dict(islice(stream, count)):
        yield list(batch), np.stack([decoded.pixels for decoded in batch.values()])


def prepared_encoder(bundle: Bundle, hardware: Hardware) -> Encoder:
    """The encoder on the device, in the precision that stored features have."""
    encoder = bundle.encoder.to(hardware.device).eval()
    if not hardware.int8:
        return encoder
    if not (quick := in_int8(bundle)):
        raise InputError("--precision int8 is for ViTs, ResNet-18 and ResNet-34. Leave it out.")
    return quick


def _decoder(bundle: Bundle, views: Views | None = None) -> Callable[[Origin], decode.Decoded]:
    if views:
        return partial(decode.decode_whole, side=views.side, bands=bundle.bands)
    fraction = bundle.preprocessing.crop
    return partial(
        decode.decode_centre, side=bundle.image_size, crop_fraction=fraction, bands=bundle.bands
    )


@torch.no_grad()
def seconds_per_image(bundle: Bundle, hardware: Hardware) -> float:
    """Time the encoder alone: the quickest of three batches, or of two if they are slow.

    The first batch of a size is up to twice as slow in bfloat16, as its kernels are generated.
    """
    encoder, size = prepared_encoder(bundle, hardware), bundle.image_size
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
        if hardware.device.type == "cpu" and len(timings) > 1 and sum(timings) > 0.5:
            break
    return min(timings) / len(inputs)


def inference_batch_size(image_size: int, hardware: Hardware) -> int:
    pixels = _CPU_BATCH_PIXELS if hardware.device.type == "cpu" else _GPU_BATCH_PIXELS
    return min(max(1, pixels // image_size**2), 256)

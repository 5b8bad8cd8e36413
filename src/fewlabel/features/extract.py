"""Running an encoder over images: the one path that fitting, evaluation and prediction all take."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fewlabel.data.images import decode
from fewlabel.data.images.origins import Embedding, Images, Origin
from fewlabel.errors import InputError
from fewlabel.features.quantised import in_int8
from fewlabel.models.bundle import Bundle
from fewlabel.models.encoder import Encoder
from fewlabel.models.preprocessing import to_unit_range
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import current_group
from fewlabel.runtime.progress import reachable, track

# On a CPU a batch's activations should stay near the cache; a GPU wants to be filled.
_CPU_BATCH_PIXELS = 6 * 224**2
_GPU_BATCH_PIXELS = 128 * 224**2
_EXCHANGE_EVERY = 512  # images of each process

OUTPUT, POOLED = "output", "pooled"  # what is read: the latter is the output and then each layer


@dataclass(frozen=True)
class Features:
    names: list[str]
    features: Tensor  # [N, D], float32 on the CPU


def embed_images(
    bundle: Bundle, images: Images, hardware: Hardware, skipped: dict[str, str]
) -> Features:
    """The encoder's output for the readable images, in order. Nothing is stored."""
    rows = {
        name: kinds[OUTPUT]
        for chunk in extract(bundle, images, hardware, skipped, with_layers=False)
        for name, kinds in chunk.items()
    }
    if not rows:
        raise decode.none_readable(images, skipped)
    names = [name for name in images if name in rows]
    return Features(names, torch.stack([rows[name] for name in names]))


def extract(
    bundle: Bundle,
    images: Images,
    hardware: Hardware,
    skipped: dict[str, str],
    *,
    with_layers: bool,
    deadline: float = math.inf,
) -> Iterator[dict[str, dict[str, Tensor]]]:
    """Chunks of features [D], by image and kind, until the monotonic `deadline` passes.

    The images are dealt out among the processes in turn, so a first part stays an even sample.
    """
    processes, failed = current_group(), dict[str, str]()
    own = dict(islice(images.items(), processes.rank, None, processes.size))
    batches = _encode(bundle, own, hardware, failed, with_layers, deadline)
    count = math.ceil(_EXCHANGE_EVERY / inference_batch_size(bundle.image_size, hardware))
    while any(shares := processes.gather(list(islice(batches, count)))):
        yield {
            name: {kind: features[row] for kind, features in by_kind.items()}
            for share in shares
            for names, by_kind in share
            for row, name in enumerate(names)
        }
    for rank, reasons in enumerate(processes.gather(failed)):
        if rank and not processes.rank:
            _require_unreadable_here_too(bundle, images, reasons, rank)
        skipped.update(reasons)


@torch.no_grad()
def _encode(
    bundle: Bundle,
    images: Images,
    hardware: Hardware,
    skipped: dict[str, str],
    with_layers: bool,
    deadline: float,
) -> Iterator[tuple[list[str], dict[str, Tensor]]]:
    encoder, began, done = prepared_encoder(bundle, hardware), time.monotonic(), 0
    with track("Embedding") as update:
        for names, pixels in encoder_inputs(bundle, images, hardware, skipped):
            with hardware.autocast():
                found = (encoder.pooled(pixels) if with_layers else encoder(pixels)).float().cpu()
            output = {OUTPUT: found[:, : encoder.width].contiguous()}
            yield names, output | ({POOLED: found} if with_layers else {})
            done += len(names)
            update(done, reachable(done, len(images), began, deadline))
            if time.monotonic() > deadline:
                return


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
    bundle: Bundle, images: Images, hardware: Hardware, skipped: dict[str, str]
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
    for names, pixels in decoded_squares(bundle, images, skipped, count):
        scaled = to_unit_range(torch.from_numpy(pixels), hardware.device)
        yield names, bundle.preprocessing.normalise(scaled)


def decoded_squares(
    bundle: Bundle, images: Images, skipped: dict[str, str], count: int = 64
) -> Iterator[tuple[list[str], decode.Pixels]]:
    """Batches of the readable images' names and pixels [B, S, S, C], in the model's framing."""
    stream = decode.decode_each(images, _decoder(bundle), skipped, count)
    while batch := dict(islice(stream, count)):
        yield list(batch), np.stack([decoded.pixels for decoded in batch.values()])


def prepared_encoder(bundle: Bundle, hardware: Hardware) -> Encoder:
    """The encoder on the device, in the precision that stored features have."""
    encoder = bundle.encoder.to(hardware.device).eval()
    if not hardware.int8:
        return encoder
    if not (quick := in_int8(bundle)):
        raise InputError("--precision int8 is for ViTs, and this model is none. Leave it out.")
    return quick


def _decoder(bundle: Bundle) -> Callable[[Origin], decode.Decoded]:
    fraction = bundle.preprocessing.crop
    return partial(
        decode.decode_centre, side=bundle.image_size, crop_fraction=fraction, bands=bundle.bands
    )


@torch.no_grad()
def seconds_per_image(bundle: Bundle, hardware: Hardware) -> float:
    """Time the encoder alone: the quickest of three batches, or of as many as take two seconds.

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
        if hardware.device.type == "cpu" and sum(timings) > 2:
            break
    return min(timings) / len(inputs)


def inference_batch_size(image_size: int, hardware: Hardware) -> int:
    pixels = _CPU_BATCH_PIXELS if hardware.device.type == "cpu" else _GPU_BATCH_PIXELS
    return min(max(1, pixels // image_size**2), 256)

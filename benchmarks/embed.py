"""`embed` with DINOv2-small, beside transformers' pipeline; the default ensemble; and masking.

python benchmarks/embed.py PHOTOS [--image-size PX] [--only PART ...] [--processor-time]

Both read the same JPEG files in turns, with their models already loaded. The peak memory of each is
that of a process of its own. It needs Linux.
"""

import argparse
import os
import resource
import statistics
import time
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from common import report
from torch.autograd.graph import saved_tensors_hooks

import fewlabel
from fewlabel.augment.masks import random_keep
from fewlabel.features.extract import inference_batch_size
from fewlabel.features.quantised import in_int8
from fewlabel.models.bundle import load_bundle
from fewlabel.models.joined import Ensemble
from fewlabel.options.learning import COMPANION, DEFAULT_START
from fewlabel.recipes.build import random_start
from fewlabel.runtime.hardware import select_hardware


def in_turns(cases: dict, args) -> dict[str, list[float]]:
    """Seconds for each case, after a round to warm up."""
    seconds = {name: [] for name in cases}
    clock = time.process_time if args.processor_time else time.perf_counter
    for _ in range(1 + args.rounds):
        for name, work in cases.items():
            began = clock()
            work()
            seconds[name].append(clock() - began)
    return {name: values[1:] for name, values in seconds.items()}


def spread(values: list[float]) -> dict:
    return {"median": statistics.median(values), "range": [min(values), max(values)]}


def compared(seconds: list[float], peer: list[float], images: int) -> dict:
    ratios = [a / b for a, b in zip(peer, seconds, strict=True)]
    return {"per_second": spread([images / each for each in seconds]), "ratio": spread(ratios)}


def theirs(paths: list[str], size: int):
    from transformers import pipeline

    dtype = select_hardware("cpu").dtype
    extract = pipeline("image-feature-extraction", DEFAULT_START, dtype=dtype, device="cpu")
    extract.image_processor = type(extract.image_processor).from_pretrained(
        DEFAULT_START, size={"shortest_edge": size * 8 // 7}, crop_size=size
    )
    return lambda: extract(paths, pool=True, batch_size=8 * 224**2 // size**2)


def ours(paths: list[str], size: int, precision: str, *, cold: bool = False):
    model = fewlabel.load(DEFAULT_START, device="cpu", precision=precision)

    def work() -> None:
        for path in paths if cold else ():
            with Path(path).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        model.embed(paths, image_size=size)

    return work


CASES = {
    "transformers, in batches": theirs,
    "fewlabel": partial(ours, precision="auto"),
    "fewlabel, int8": partial(ours, precision="int8"),
    "fewlabel, int8, files not cached": partial(ours, precision="int8", cold=True),
}


def peak_gigabytes(name: str, paths: list[str], size: int) -> float:
    CASES[name](paths, size)()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def embedding(args) -> None:
    paths = [*map(str, sorted(args.photos.rglob("*.jpg")))][: args.images]
    size = args.image_size
    found = in_turns({name: case(paths, size) for name, case in CASES.items()}, args)
    for name, seconds in found.items():
        report(embed=name, **compared(seconds, found["transformers, in batches"], len(paths)))


def memory(args) -> None:
    paths = [*map(str, sorted(args.photos.rglob("*.jpg")))][: args.images]
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in CASES:
            report(embed=name, gigabytes=pool.apply(peak_gigabytes, (name, paths, args.image_size)))


@torch.no_grad()
def ensemble(args) -> None:
    """One batch through both default networks, with their inner layers, as `fit` reads it."""
    import timm
    from transformers import AutoModel

    hardware, size = select_hardware("cpu"), args.image_size
    vit = AutoModel.from_pretrained(DEFAULT_START, dtype=hardware.dtype).eval()
    resnet = timm.create_model("resnet18").to(hardware.dtype).eval()
    first, second = load_bundle(DEFAULT_START), load_bundle(COMPANION)
    both = Ensemble([(each.spec, each.encoder) for each in (first, second)]).eval()
    images = torch.randn(inference_batch_size(size, hardware), 3, size, size)
    given = images.to(hardware.dtype, memory_format=torch.channels_last)

    def peers() -> None:
        vit(given, output_hidden_states=True)
        resnet.forward_intermediates(given)

    def read(encoder) -> None:
        with hardware.autocast():
            encoder(images)

    cases = {
        "transformers and timm": peers,
        "fewlabel": partial(read, both),
        "fewlabel, int8": partial(read, in_int8(first.with_encoder(both, both.spec))),
    }
    found = in_turns(cases, args)
    for name, seconds in found.items():
        report(ensemble=name, **compared(seconds, found["transformers and timm"], len(images)))


def masking(args) -> None:
    """ViT-S/16's anchor pass, forward and back, on 8 images of 224 px."""
    hardware, encoder = (
        select_hardware("cpu"),
        random_start("vit-small/16", image_size=224, seed=0).encoder,
    )
    images, kept_bytes = torch.randn(8, 3, 224, 224), {}
    weights = {weight.untyped_storage() for weight in encoder.parameters()}

    def anchor_pass(ratio: float) -> None:
        kept = set()
        with (
            hardware.autocast(),
            saved_tensors_hooks(lambda t: kept.add(t.untyped_storage()) or t, lambda t: t),
        ):
            features = encoder(images, random_keep(8, 196, ratio, torch.Generator()))
        kept_bytes[ratio] = sum(storage.nbytes() for storage in kept - weights)
        features.sum().backward()

    cases = {ratio: lambda ratio=ratio: anchor_pass(ratio) for ratio in (0, 0.7)}
    for ratio, seconds in in_turns(cases, args).items():
        report(masked=ratio, seconds=spread(seconds), activation_megabytes=kept_bytes[ratio] / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine")
    parts = {each.__name__: each for each in (memory, embedding, ensemble, masking)}
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    for name in args.only:
        parts[name](args)
    hardware = select_hardware("cpu")
    report(hardware=str(hardware), matrix_gigaflops=hardware.flops_per_second() / 1e9)


if __name__ == "__main__":
    main()

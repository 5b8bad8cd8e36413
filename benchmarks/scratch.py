"""From scratch: k-NN accuracy of lightly's NNCLR example, and ours in a twentieth of its time.

python benchmarks/scratch.py DATA [--only lightly|fewlabel]

DATA holds train/ and test/ with class folders. lightly's clock covers its steps alone; ours covers
the whole command, from an empty cache. Both are scored by the same k-NN on all the labels.
"""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import peer
import torch
from common import fewlabel, report

from fewlabel.classify.estimate import measure, top_classes
from fewlabel.classify.neighbours import knn_votes
from fewlabel.data.labels.labelled import read_class_folders
from fewlabel.runtime.hardware import select_hardware

_SCORINGS = 4


def lightly_knn(backbone, data: Path) -> float:
    from lightly.transforms.utils import IMAGENET_NORMALIZE
    from PIL import Image
    from torchvision import transforms

    prepare = transforms.Compose(
        [transforms.Resize(32), transforms.ToTensor(), transforms.Normalize(**IMAGENET_NORMALIZE)]
    )

    @torch.no_grad()
    def features(part):
        pixels = [prepare(Image.open(path).convert("RGB")) for path in part.images.values()]
        return torch.cat([backbone.eval()(chunk) for chunk in torch.stack(pixels).split(256)])

    train, test = (read_class_folders(data / part) for part in ("train", "test"))
    votes = knn_votes(features(train), train.of(train.images), features(test))
    backbone.train()
    return measure(top_classes(votes, list(train.counts())), test.of(test.images)).accuracy


def run_lightly(data: Path, seconds: float) -> None:
    torch.manual_seed(0)
    hardware = select_hardware("cpu")
    model, optimizer, transform = peer.nnclr_example()

    def train(stream, seconds):
        began, steps = time.monotonic(), 0
        while time.monotonic() - began < seconds:
            with hardware.autocast():
                loss = model(next(stream))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
        return steps, steps / (time.monotonic() - began)

    # Trying the worker counts is training too, and is a gift to lightly: it is off the clock.
    streams = {
        workers: peer.batches(data / "train", transform, batch_size=256, workers=workers)
        for workers in {0, 1, os.cpu_count()}
    }
    workers = max(streams, key=lambda count: train(streams[count], seconds / 100)[1])
    steps = 0
    for part in range(1, _SCORINGS + 1):
        steps += train(streams[workers], seconds / _SCORINGS)[0]
        report(
            trainer="lightly",
            workers=workers,
            seconds=part * seconds / _SCORINGS,
            images_seen=256 * steps,
            knn=lightly_knn(model.backbone, data),
        )


def run_ours(data: Path, work: Path, seconds: float, seed: int) -> None:
    out = work / "run"
    os.environ["FEWLABEL_CACHE"] = str(work / "cache")
    options = ["--init", "none", "--budget", f"{seconds}s", "--seed", seed, "--device", "cpu"]
    run = fewlabel("pretrain", data / "train", "--out", out, *options)
    parts = ["--train", data / "train", "--test", data / "test"]
    score = fewlabel("evaluate", out, *parts, "--protocol", "knn").result["results"][0]
    report(
        trainer="fewlabel",
        seed=seed,
        seconds=run.seconds,
        images_seen=run.result["images_seen"],
        knn=score["accuracy"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=20, help="lightly's")
    parser.add_argument("--seeds", type=int, default=3, help="ours")
    parser.add_argument("--only", choices=["lightly", "fewlabel"])
    args = parser.parse_args()
    if args.only != "fewlabel":
        run_lightly(args.data, 60 * args.minutes)
    if args.only != "lightly":
        for seed in range(args.seeds):
            with TemporaryDirectory() as work:
                run_ours(args.data, Path(work), 60 * args.minutes / 20, seed)


if __name__ == "__main__":
    main()

"""`fit` with 50 labels: its time and memory, and the test accuracy that each of its steps adds.

python benchmarks/fit.py DATA WORK [--budget T] [OPTION OF FIT ...]

DATA holds train/ and test/ with class folders; or only class folders, of which every third image
is then held out; or Fashion-MNIST's four files. WORK keeps the run and its cache, so the first
call starts with no stored features.

The command runs once, on the first draw of labels. The other draws share its learnt encoder and
repeat the rest: the choice between that encoder and the frozen start, the classifier, its estimate.
"""

import argparse
import gzip
import math
import os
import random
import statistics
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from common import fewlabel, report
from PIL import Image

from fewlabel.classify.calibration import calibration_error
from fewlabel.classify.choice import Choice
from fewlabel.classify.estimate import measure, top_classes
from fewlabel.classify.final import fit_and_estimate
from fewlabel.classify.probe import fit_probe
from fewlabel.classify.retrieval import is_clearly_better
from fewlabel.classify.self_training import SelfTraining
from fewlabel.classify.suggest import rows_to_label
from fewlabel.data.images.scan import first, in_sample_order
from fewlabel.data.labels.labelled import read_class_folders
from fewlabel.data.labels.tables import write_table
from fewlabel.evaluation.context import ProtocolContext
from fewlabel.evaluation.finetune import finetune
from fewlabel.evaluation.subsets import draw_shots
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import load_bundle
from fewlabel.options.comparing import ProtocolOptions
from fewlabel.options.learning import DEFAULT_START
from fewlabel.runtime.budget import parse_duration
from fewlabel.runtime.hardware import select_hardware

_LABELS = 50
_CANDIDATES = 600  # that the draws are made from, since the frozen start embeds slowly
_POOL_SHARE = 0.15  # of its time, which `fit` gives to the unlabelled images of the kept encoder
_FINETUNE_SIZE, _FINETUNE_EPOCHS, _FINETUNE_TEST = 112, 20, 500  # a draw at 224 px takes minutes


def unpack_idx(data: Path, folder: Path) -> Path:
    for part, prefix in (("train", "train"), ("test", "t10k")):
        images, labels = (
            np.frombuffer(gzip.decompress((data / name).read_bytes()), np.uint8, offset=offset)
            for name, offset in (
                (f"{prefix}-images-idx3-ubyte.gz", 16),
                (f"{prefix}-labels-idx1-ubyte.gz", 8),
            )
        )
        for number, (image, label) in enumerate(
            zip(images.reshape(-1, 28, 28), labels, strict=True)
        ):
            if not (path := folder / part / str(label) / f"{number:05}.png").exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(path)
    return folder


def arrange(data: Path, work: Path, *, long_tail: bool) -> Path:
    """Links, where the images must be split or cut to 100:10:1 by thirds of the classes."""
    if any(data.glob("*-ubyte.gz")):
        data = unpack_idx(data, work / "unpacked")
    if (data / "train").is_dir() and not long_tail:
        return data
    parts = {part: sorted((data / part).glob("*/*")) for part in ("train", "test")}
    if not parts["train"]:
        images = [path for path in sorted(data.glob("*/*")) if path.is_file()]
        parts = {"train": [p for n, p in enumerate(images) if n % 3], "test": images[::3]}
    classes = sorted({path.parent.name for path in parts["train"]})
    for part, paths in parts.items():
        for number, path in enumerate(paths):
            stride = 10 ** (classes.index(path.parent.name) % 3) if long_tail else 1
            link = work / "data" / part / path.parent.name / path.name
            if number % stride == 0 and not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path.resolve())
    return work / "data"


def draw_labels(candidates, draw: int, *, long_tail: bool):
    """As many of each class; or with a long tail, two of each and the rest as they come."""
    shots = 2 if long_tail else _LABELS // len(candidates.counts())
    names = list(draw_shots(candidates, shots, seed=0, draw=draw).images)
    others = [name for name in candidates.images if name not in names]
    return candidates.only(names + random.Random(draw).sample(others, _LABELS - len(names)))


class Model:
    """An encoder, with its features of the test images and of as many others as `fit` embeds."""

    def __init__(self, bundle, train, test, *, pool_size: int | None, seconds: float) -> None:
        self.bundle, self.store, self.train, self._test = (
            bundle,
            FeatureStore(select_hardware()),
            train,
            test,
        )
        images = in_sample_order(train.images, 0)
        if pool_size is None:  # `fit` did not keep this encoder, so give it the same time
            pool_size = len(self.read(first(images, 20_000), time.monotonic() + seconds).names)
        self.pool = first(images, pool_size)

    def read(self, images, deadline=math.inf):
        return self.store.read(self.bundle, images, deadline=deadline)

    def test(self):
        return self.read(self._test.images).features

    def self_training(self, labelled, *, with_pool: bool) -> SelfTraining:
        others = {n: p for n, p in self.pool.items() if n not in labelled.images}
        unlabelled = self.read(others).features if others and with_pool else None
        return SelfTraining(
            self.read(labelled.images).features, labelled.of(labelled.images), unlabelled
        )

    def suggested(self, seed: int, rounds: int):
        names = []
        for _ in range(rounds):
            pool = self.read(self.train.only(names).images | dict(self.pool))
            rows = rows_to_label(pool.features, self.train.of(names), _LABELS // rounds, seed=seed)
            names += [pool.names[row] for row in rows]
        return self.train.only(names)


def pipeline(start: Model, learnt: Model, labelled, truth: list[str]) -> dict[str, float]:
    before, after = (model.self_training(labelled, with_pool=False) for model in (start, learnt))
    helped = is_clearly_better(after.features, before.features, after.labels)
    kept, plain = (learnt, after) if helped else (start, before)
    pooled = kept.self_training(labelled, with_pool=True)
    final = fit_and_estimate(
        Choice(pooled, *((before, pooled) if helped else (pooled, after)), None),
        seed=0,
        curve=False,
    )
    scores = {
        name: measure(classifier.predict(model.test()), truth)
        for name, classifier, model in (
            ("frozen start", fit_probe(before.features, before.labels), start),
            ("learnt encoder", fit_probe(after.features, after.labels), learnt),
            ("the better of the two", plain.fit(), kept),
            ("with unlabelled images", final.classifier, kept),
        )
    }
    accuracy, estimate = scores["with unlabelled images"].accuracy, final.estimate
    right = torch.tensor([*map(str.__eq__, final.classifier.predict(kept.test()), truth)])
    confidences = final.classifier.probabilities(kept.test()).amax(dim=1)
    return {name: score.accuracy for name, score in scores.items()} | {
        "gain": accuracy - scores["frozen start"].accuracy,
        "balanced, frozen": scores["frozen start"].balanced_accuracy,
        "balanced": scores["with unlabelled images"].balanced_accuracy,
        "estimate less test": estimate.accuracy - accuracy,
        "interval holds": estimate.low <= accuracy <= estimate.high,
        "calibration error": calibration_error(confidences, right),
        "unfamiliar": float(final.classifier.unfamiliar(kept.test()).float().mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--suggested-draws", type=int, default=5)
    parser.add_argument("--finetune-draws", type=int, default=0, help="half a minute each")
    parser.add_argument("--budget", default="10m")
    parser.add_argument("--test-images", type=int, default=2000)
    parser.add_argument("--long-tail", action="store_true")
    args, options = parser.parse_known_args()
    os.environ["FEWLABEL_CACHE"] = str(args.work / "cache")
    data, out = arrange(args.data, args.work, long_tail=args.long_tail), args.work / "fit"
    train, test = (read_class_folders(data / part) for part in ("train", "test"))
    test = test.only(first(in_sample_order(test.images, seed=0), args.test_images))
    some = first(in_sample_order(train.images, seed=1), _CANDIDATES)
    candidates = train.only({**some, **draw_shots(train, 5, seed=1, draw=0).images})
    draws = [draw_labels(candidates, n, long_tail=args.long_tail) for n in range(args.draws)]
    write_table(args.work / "labels.csv", ("path", "label"), draws[0].labels.items())

    run = fewlabel(
        "fit",
        data / "train",
        "--labels",
        args.work / "labels.csv",
        "--out",
        out,
        "--budget",
        args.budget,
        *options,
    )
    facts = {key: run.result[key] for key in ("kept", "steps", "unlabelled_used")}
    report(seconds=round(run.seconds), gigabytes=run.peak_gigabytes, test_images=len(test), **facts)

    kept_learnt = run.result["kept"] == "learnt"
    frozen = load_bundle(DEFAULT_START).at_size(run.result["start"]["image_size"])
    bundle = load_bundle(out if kept_learnt else out / "learnt")
    seconds = _POOL_SHARE * parse_duration(args.budget)
    used = {run.result["kept"]: run.result["unlabelled_used"]}
    start, learnt = (
        Model(each, train, test, pool_size=used.get(name), seconds=seconds)
        for name, each in (("start", frozen), ("learnt", bundle))
    )
    truth, rows = test.of(test.images), defaultdict(list)
    for labelled in draws:
        for name, value in pipeline(start, learnt, labelled, truth).items():
            rows[name].append(value)
    kept = learnt if kept_learnt else start
    for rounds in (1, 2) if len(kept.pool) > 2 * _LABELS else ():
        for seed in range(args.suggested_draws):
            trained = kept.self_training(kept.suggested(seed, rounds), with_pool=True)
            accuracy = measure(trained.fit().predict(kept.test()), truth).accuracy
            rows[f"suggested, in {rounds} round{'s' * (rounds > 1)}"].append(accuracy)
    for labelled in draws[: args.finetune_draws]:
        context = ProtocolContext(
            frozen.at_size(_FINETUNE_SIZE),
            first(test.images, _FINETUNE_TEST),
            ProtocolOptions(protocol="finetune", epochs=_FINETUNE_EPOCHS),
            FeatureStore(select_hardware()),
        )
        scored = finetune(context, labelled)
        rows["fine-tuned"].append(
            measure(top_classes(scored.scores, scored.classes), test.of(scored.names)).accuracy
        )
    for name, values in rows.items():
        figures = {"mean": statistics.fmean(values), "std": statistics.pstdev(map(float, values))}
        report(row=name, draws=len(values), **{key: round(v, 4) for key, v in figures.items()})


if __name__ == "__main__":
    main()

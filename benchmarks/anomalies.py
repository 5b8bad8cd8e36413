"""`fit` on normal images alone, beside anomalib's PatchCore and AnomalyDINO on the same images.

python benchmarks/anomalies.py COLLECTION WORK [--peers] [--judge-on train|test] [--image-size PX]

COLLECTION is as for faults.py. The seconds are of the CPU, to learn from one draw of `good` images
and score the others. They include loading the weights, and not importing the libraries.
"""

import argparse
import random
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import report
from PIL import Image
from sklearn.metrics import roc_auc_score

import fewlabel
import fewlabel.commands.fit
import fewlabel.commands.predict

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def ours(good: list[Path], judged: list[Path], run: Path, image_size: int | None) -> np.ndarray:
    fewlabel.fit(good, ["good"] * len(good), run, report=False, image_size=image_size)
    found = fewlabel.predict(run, judged)
    scores = dict(zip(found.paths, found.anomaly_scores, strict=True))
    return np.array([scores[str(path)] for path in judged])


def peers() -> dict:
    """With the sizes and settings that anomalib gives them by default."""
    from anomalib.models.image.anomaly_dino.torch_model import AnomalyDINOModel
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    patchcore = partial(PatchcoreModel, layers=["layer2", "layer3"])
    return {
        "PatchCore": partial(by_peer, patchcore, 256, lambda model: model.subsample_embedding(0.1)),
        "AnomalyDINO": partial(by_peer, AnomalyDINOModel, 252, AnomalyDINOModel.fit),
    }


@torch.no_grad()
def by_peer(
    make, side: int, finish, good: list[Path], judged: list[Path], _run: Path
) -> np.ndarray:
    def batches(paths: list[Path]):
        for start in range(0, len(paths), 6):
            images = (Image.open(path).convert("RGB") for path in paths[start : start + 6])
            pixels = np.stack([image.resize((side, side), Image.BICUBIC) for image in images])
            yield (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - MEAN) / STD

    model = make().train()
    for batch in batches(good):
        model(batch)
    finish(model)
    return torch.cat(
        [model.eval()(batch).pred_score.flatten() for batch in batches(judged)]
    ).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collection", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--judge-on", choices=["train", "test"], default="test")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--good", type=int, default=20)
    parser.add_argument("--image-size", type=int)
    args = parser.parse_args()
    methods = {"fewlabel": partial(ours, image_size=args.image_size)}
    for name, method in (methods | (peers() if args.peers else {})).items():
        found = defaultdict(list)
        for draw in range(args.draws):
            every = sorted((args.collection / "train/good").iterdir())
            good = random.Random(draw).sample(every, args.good)
            judged = sorted({*(args.collection / args.judge_on).glob("*/*")} - {*good})
            began = time.process_time()
            scores = method(good, judged, args.work / f"run-{draw}")
            found["seconds"].append(time.process_time() - began)
            is_faulty = np.array([path.parent.name != "good" for path in judged])
            found["auroc"].append(100 * roc_auc_score(is_faulty, scores))
            if name in methods:
                found["caught"].append(100 * np.mean(scores[is_faulty] > 0))
                found["false_alarms"].append(100 * np.mean(scores[~is_faulty] > 0))
        figures = {key: f"{np.mean(own):.1f} ± {np.std(own):.1f}" for key, own in found.items()}
        report(method=name, **figures)


if __name__ == "__main__":
    main()

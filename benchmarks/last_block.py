"""What a last block should learn with: the methods at equal time, augmentations, and labels.

python benchmarks/last_block.py TRAIN [--augment KIND] [--depth N] [--image-size PX]

The variants share a reading of the frozen start, and train for the same seconds. Each draw of five
labels a class has its own training. Scores are on a slice of TRAIN, so they may choose defaults.
"""

import argparse
import statistics
import time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from common import report

from fewlabel.classify.estimate import measure
from fewlabel.classify.self_training import SelfTraining
from fewlabel.data.images.decode import decode_each, decode_whole
from fewlabel.data.images.scan import in_sample_order
from fewlabel.data.images.source import StoredViews
from fewlabel.data.labels.labelled import read_class_folders
from fewlabel.evaluation.subsets import draw_shots
from fewlabel.features.extract import encoder_inputs
from fewlabel.losses.numerics import cosine_logits
from fewlabel.methods.base import Loss, Setup
from fewlabel.methods.nnclr import NNCLR
from fewlabel.models.bundle import load_bundle
from fewlabel.models.encoder import Layer
from fewlabel.models.last_block import LastBlock, Whitener
from fewlabel.models.preprocessing import to_unit_range
from fewlabel.options.learning import DEFAULT_START
from fewlabel.parts import make_views
from fewlabel.recipes.presets import preset_keys
from fewlabel.recipes.recipe import complete_recipe, stated_settings
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.progress import silence
from fewlabel.train.checkpoint import Position
from fewlabel.train.loop import train
from fewlabel.train.trainer import Trainer

_BATCH_SIZE, _SCORED, _CPU = 256, 1500, select_hardware("cpu", "float32")


class Guided(NNCLR):
    """The labelled images vote on each view's class, and the other view must agree, as in PAWS."""

    def loss(self, batch):
        plain, (vectors, classes) = super().loss(batch), self.labelled
        views = torch.cat([view.render(view.images) for view in batch.views])
        turn = int(torch.randint(len(vectors), (), generator=batch.generator))
        projections = self.projector(self.encoder(torch.cat([views, vectors[turn]])))
        queries, support = projections.split([len(views), len(classes)])
        votes = cosine_logits(queries, support, temperature=0.1).softmax(dim=1) @ classes
        targets = F.normalize(votes.detach().roll(len(views) // 2, dims=0) ** 4, p=1, dim=1)
        agreement = -(targets * votes.clamp(min=1e-8).log()).sum(dim=1).mean()
        return Loss(plain.total + 0.1 * agreement, plain.features)


def recipe_of(method, settings):
    stated = stated_settings(f"{method}-last-block", settings)
    return complete_recipe(stated, method=None, from_scratch=False)


@torch.no_grad()
def read_views(start, images, preset, args):
    augmentation, parts = recipe_of("nnclr", preset_keys([preset])).augment, []
    stream = decode_each(images, partial(decode_whole, side=args.image_size), {})
    while batch := [decoded.pixels for _, decoded in islice(stream, 16)]:
        pixels = to_unit_range(torch.from_numpy(np.stack(batch)), _CPU.device)
        views = make_views(pixels, args.image_size, count=2, augmentation=augmentation)
        tokens = start.encoder.pooled_tokens(start.preprocessing.normalise(views), args.depth)
        parts.append(tokens.unflatten(0, (2, -1)).clone())
    return torch.cat(parts, dim=1)


def learn(variant, vectors, numbers, start, seconds, seed):
    """`numbers` are the images' classes, and -1 for the unlabelled."""
    method, _, guidance = variant.partition(", labels ")
    oracle = {"nnclr.positive": "oracle"} if guidance == "in the support set" else {}
    recipe, images = recipe_of(method, oracle), StoredViews(vectors.numpy())
    torch.manual_seed(seed)
    block = LastBlock(vectors.shape[2], start.encoder.width)
    setup = Setup(start.image_size, _BATCH_SIZE, len(images), recipe.augment)
    if guidance == "as prototypes":
        built = Guided(recipe.method_settings, block, setup)
        built.labelled = vectors[:, numbers >= 0], F.one_hot(numbers[numbers >= 0]).float()
    else:
        built = recipe.method_settings.build(block, setup)
    images.labels = numbers.numpy()
    trainer = Trainer(
        built,
        images,
        preprocessing=start.preprocessing,
        settings=recipe.optimizer,
        hardware=_CPU,
        batch_size=_BATCH_SIZE,
        seed=seed,
    )
    position = Position(600)
    with silence():
        train(trainer, position, deadline=time.monotonic() + seconds, max_steps=10_000)
    return built.learnt_encoder().eval().requires_grad_(False), position.step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("--augment", default="overhead")
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--image-size", type=int, default=84)
    parser.add_argument("--images", type=int, default=4000)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--draws", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    every, start = read_class_folders(args.train), load_bundle(DEFAULT_START)
    chosen = every.only(islice(in_sample_order(every.images, seed=2), args.images))
    scored = chosen.only(islice(chosen.images, _SCORED))
    names, truth, classes = [*scored.images], scored.of(scored.images), scored.numbers()
    with torch.no_grad():
        batches = encoder_inputs(start.at_size(args.image_size + 28), scored.images, _CPU, {})
        whole = torch.cat([start.encoder.pooled_tokens(x, args.depth) for _, x in batches])
    guided = ["nnclr, labels in the support set", "nnclr, labels as prototypes"]
    variants = {"photo": ["nnclr"], args.augment: ["nnclr", "msn", "msn-nn", *guided]}
    for preset, own in variants.items():
        readings = read_views(start, chosen.images, preset, args)
        whitener = Whitener(Layer(args.depth, mean=True), readings)
        vectors = torch.stack([whitener(view) for view in readings])
        for variant in own:
            accuracies, steps = [], []
            for draw in range(args.draws):
                rows = [*map(names.index, draw_shots(scored, 5, seed=0, draw=draw).images)]
                rest = sorted(set(range(len(names))) - set(rows))
                numbers = torch.full((len(chosen),), -1)
                numbers[rows] = torch.tensor([classes[names[row]] for row in rows])
                block, taken = learn(variant, vectors, numbers, start, args.seconds, draw)
                features = block(whitener(whole))
                teacher = SelfTraining(features[rows], [truth[row] for row in rows], features[rest])
                guesses = teacher.fit().predict(features[rest])
                accuracies.append(measure(guesses, [truth[row] for row in rest]).accuracy)
                steps.append(taken)
            report(
                variant=variant,
                augment=preset,
                mean=round(statistics.fmean(accuracies), 4),
                std=round(statistics.pstdev(accuracies), 4),
                steps=statistics.median(steps),
            )


if __name__ == "__main__":
    main()

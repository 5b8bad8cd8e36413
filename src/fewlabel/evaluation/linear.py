"""The linear protocol: a linear layer on frozen features of random crops and flips.

A layer for each learning rate trains on the same features, so the sweep costs no more passes
through the encoder. N images, D width, R rates, C classes.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewlabel.augment.views import ViewSpec
from fewlabel.classify.estimate import measure, top_classes
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import TrainingError
from fewlabel.evaluation.context import CROPS_AND_FLIPS, ProtocolContext, Scored
from fewlabel.evaluation.subsets import hold_out
from fewlabel.features.extract import inference_batch_size
from fewlabel.runtime.process_group import current_group
from fewlabel.runtime.progress import track
from fewlabel.runtime.schedules import cosine
from fewlabel.train.batches import BatchMaker

_EPOCHS, _PASSES, _BATCH_SIZE = 100, 5, 256
_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)


def linear(context: ProtocolContext, train: Labelled) -> Scored:
    asked, device, classes = context.asked, context.store.hardware.device, list(train.counts())
    rates, epochs = asked.learning_rate or _RATES, asked.epochs or _EPOCHS
    passes = min(asked.passes or _PASSES, epochs)
    rest, held = hold_out(train, seed=asked.seed) if len(rates) > 1 else (train, None)
    batches = BatchMaker(context.decoded(rest, classes), context.bundle.preprocessing, device)
    generator = torch.Generator().manual_seed(asked.seed)
    labels = torch.from_numpy(batches.images.labels)
    features = _augmented_features(context, batches, generator, f"Pass 1 of {passes}")
    layers = _Layers(features, len(rates), len(classes)).to(device)
    optimizer = torch.optim.SGD(
        [{"params": each.parameters()} for each in layers.each], momentum=0.9
    )
    for number, share in enumerate(np.array_split(np.arange(epochs), passes), start=1):
        if number > 1:
            features = _augmented_features(
                context, batches, generator, f"Pass {number} of {passes}"
            )
        for epoch in share:
            order = torch.randperm(len(labels), generator=generator)
            parts = order.tensor_split(math.ceil(len(order) / _BATCH_SIZE))
            for step, rows in enumerate(parts):
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = cosine(rate, 0.0, (epoch + step / len(parts)) / epochs)
                logits, truth = layers(features[rows].to(device)), labels[rows].to(device)
                torch.stack([F.cross_entropy(each, truth) for each in logits]).sum().backward()
                optimizer.step()
                optimizer.zero_grad()

    layers.cpu().requires_grad_(False)
    best = 0
    if held:
        validation = context.features(held.images)
        accuracies = [
            measure(top_classes(logits, classes), held.of(validation.names)).accuracy
            for logits in layers(validation.features)
        ]
        best = accuracies.index(max(accuracies))
    test = context.features(context.test)
    scores = layers(test.features)[best]
    if not scores.isfinite().all():
        raise TrainingError("The linear layer's weights are not finite. Lower --learning-rate.")
    return Scored(test.names, classes, scores, {"learning_rate": rates[best]} if held else {})


class _Layers(nn.Module):
    """From features [N, D] to logits [R, N, C]. Standardising them suits one sweep to any scale."""

    mean: Tensor
    std: Tensor

    def __init__(self, sample: Tensor, rates: int, classes: int) -> None:
        super().__init__()
        std = sample.std(dim=0)
        self.register_buffer("mean", sample.mean(dim=0))
        self.register_buffer("std", std + 1e-3 * std.mean() + 1e-12)  # some features never vary
        self.each = nn.ModuleList(nn.Linear(sample.shape[1], classes) for _ in range(rates))
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, features: Tensor) -> Tensor:
        standard = (features - self.mean) / self.std
        return torch.stack([layer(standard) for layer in self.each])


@torch.no_grad()
def _augmented_features(
    context: ProtocolContext, batches: BatchMaker, generator: torch.Generator, title: str
) -> Tensor:
    """The features [N, D] of one new view of each image, on the CPU."""
    bundle, hardware, processes = context.bundle, context.store.hardware, current_group()
    encoder, count = bundle.encoder.to(hardware.device).eval(), len(batches.images)
    specs, found = [ViewSpec(bundle.image_size, CROPS_AND_FLIPS)], {}
    batch_size = inference_batch_size(bundle.image_size, hardware)
    with track(title) as update:
        for turn, start in enumerate(range(0, count, batch_size)):
            end = min(count, start + batch_size)
            # Every process draws every batch, so that the views do not depend on their number.
            (view,) = batches.make(np.arange(start, end), specs, generator).views
            if turn % processes.size == processes.rank:
                with hardware.autocast():
                    found[start] = view.through(encoder).cpu()
            update(end, count)
    for share in processes.gather(found):
        found |= share
    return torch.cat([found[start] for start in sorted(found)])

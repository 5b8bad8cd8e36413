"""The protocols that train the encoder on the labels: finetune, and partial for its last block."""

import copy
from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import nn

from fewlabel.augment.views import ViewSpec
from fewlabel.classify.estimate import measure, top_classes
from fewlabel.data.images.origins import Images
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import Diverged
from fewlabel.evaluation.context import CROPS_AND_FLIPS, ProtocolContext, Scored
from fewlabel.evaluation.subsets import hold_out
from fewlabel.features.extract import embed_images
from fewlabel.methods.base import Loss, Method
from fewlabel.methods.batch import Batch
from fewlabel.models.encoder import Encoder
from fewlabel.runtime.progress import say
from fewlabel.train.checkpoint import Position
from fewlabel.train.loop import train as run_loop
from fewlabel.train.optimizer import OptimizerSettings
from fewlabel.train.trainer import Trainer

_EPOCHS, _BATCH_SIZE, _HEAD_RATE = 30, 32, 3e-3


class Supervised(Method):
    def __init__(self, encoder: Encoder, image_size: int, classes: int) -> None:
        super().__init__()
        self.encoder, self.views = encoder, [ViewSpec(image_size, CROPS_AND_FLIPS)]
        # Standardised features and a head of zeros: no random gradient reaches the encoder.
        self.norm = nn.BatchNorm1d(encoder.width, affine=False)
        self.head = nn.Linear(encoder.width, classes)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.encoder.modules():
            weights = list(module.parameters())
            if weights and not any(weight.requires_grad for weight in weights):
                module.eval()  # a frozen block keeps its batch statistics too
        return self

    def loss(self, batch: Batch) -> Loss:
        features = batch.views[0].through(self.encoder)
        logits = self.head(self.norm(features))
        return Loss(F.cross_entropy(logits.float(), batch.labels, label_smoothing=0.1), features)

    def describe(self) -> str:
        return f"{self.head.out_features:,} classes"


def finetune(context: ProtocolContext, train: Labelled) -> Scored:
    """Of several learning rates, a validation split chooses one, which then trains on all."""
    rates = context.asked.learning_rate or [context.bundle.encoder.finetuning_rate]
    if len(rates) == 1:
        return _tuned(context, train, context.test, rates[0])
    rest, held = hold_out(train, seed=context.asked.seed)

    def accuracy(rate: float) -> float:
        try:
            scored = _tuned(context, rest, held.images, rate)
        except Diverged:
            return -1.0
        return measure(top_classes(scored.scores, scored.classes), held.of(scored.names)).accuracy

    rate = max(rates, key=accuracy)
    return replace(_tuned(context, train, context.test, rate), chosen={"learning_rate": rate})


def _tuned(context: ProtocolContext, train: Labelled, queries: Images, rate: float) -> Scored:
    asked, bundle, classes = context.asked, context.bundle, list(train.counts())
    encoder = copy.deepcopy(bundle.encoder).requires_grad_(True)
    if asked.protocol == "partial":
        encoder.freeze_before_last_block()
    method = Supervised(encoder, bundle.image_size, len(classes))
    images = context.decoded(train, classes)
    batch_size = min(_BATCH_SIZE, len(images))
    settings = OptimizerSettings(
        learning_rate=_HEAD_RATE,
        encoder_rate_factor=rate / _HEAD_RATE,
        layer_decay=encoder.finetuning_layer_decay,
    )
    trainer = Trainer(
        method,
        images,
        preprocessing=bundle.preprocessing,
        settings=settings,
        hardware=context.store.hardware,
        batch_size=batch_size,
        seed=asked.seed,
    )
    steps = (asked.epochs or _EPOCHS) * (len(images) // batch_size)
    say(f"Tuning on {len(images):,} labels, {method.describe()}: {steps:,} steps at rate {rate:g}.")
    try:
        run_loop(trainer, Position(steps))
    except Diverged as error:
        raise Diverged(f"Tuning at rate {rate:g} diverged. Lower --learning-rate.") from error
    embedded = embed_images(
        bundle.with_encoder(encoder), queries, context.store.hardware, context.store.skipped
    )
    with torch.no_grad():
        method.cpu().eval()
        return Scored(embedded.names, classes, method.head(method.norm(embedded.features)))

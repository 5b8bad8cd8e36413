"""The protocols that train the encoder on the labels: finetune, and partial for its last block."""

import copy
import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from fewlabel.augment.views import ViewSpec
from fewlabel.classify.estimate import measure, top_classes
from fewlabel.data.images.fingerprints import content_digest
from fewlabel.data.images.origins import Images, size_of
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import Diverged
from fewlabel.evaluation.context import CROPS_AND_FLIPS, ProtocolContext, Scored
from fewlabel.evaluation.subsets import hold_out
from fewlabel.features.extract import embed_images
from fewlabel.methods.supervised import Supervised
from fewlabel.runtime.process_group import current_group, on_first
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import CHECKPOINT
from fewlabel.train.checkpoint import Position, load_checkpoint
from fewlabel.train.loop import train as run_loop
from fewlabel.train.optimizer import OptimizerSettings
from fewlabel.train.run_log import RunLog
from fewlabel.train.trainer import Trainer

_EPOCHS, _BATCH_SIZE, _HEAD_RATE = 30, 32, 3e-3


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
    if asked.drop_path:
        encoder.drop_paths(asked.drop_path)
    if asked.protocol == "partial":
        encoder.freeze_before_last_block()
    view = ViewSpec(bundle.image_size, CROPS_AND_FLIPS)
    method = Supervised(encoder, view, len(classes), mixup=asked.mixup, cutmix=asked.cutmix)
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
        if context.checkpoints:
            _train_resumably(trainer, steps, context.checkpoints / _digest(context, train, rate))
        else:
            run_loop(trainer, Position(steps))
    except Diverged as error:
        raise Diverged(f"Tuning at rate {rate:g} diverged. Lower --learning-rate.") from error
    embedded = embed_images(
        bundle.with_encoder(encoder), queries, context.store.hardware, context.store.skipped
    )
    with torch.no_grad():
        method.cpu().eval()
        return Scored(embedded.names, classes, method.head(method.norm(embedded.features)))


def _digest(context: ProtocolContext, train: Labelled, rate: float) -> str:
    """Of the model, the labels and the settings, so that no other tuning takes up its checkpoint.

    The precision counts. The micro-batch does not, so a tuning that ran out of memory may go on.
    """
    asked, sizes = context.asked, [size_of(origin) for origin in train.images.values()]
    images = on_first(content_digest)(train.images), sizes
    settings = asked.protocol, asked.epochs, asked.seed, asked.drop_path, asked.mixup, asked.cutmix
    facts = context.store.key(context.bundle), images, train.of(train.images), settings, rate
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _train_resumably(trainer: Trainer, steps: int, folder: Path) -> None:
    """The last checkpoint is kept, so that a kill in a later draw does not repeat this one."""
    resumes = current_group().from_first((folder / CHECKPOINT).exists())
    position = load_checkpoint(folder / CHECKPOINT, trainer) if resumes else Position(steps)
    if resumes:
        say(f"Resuming after step {position.step:,}.")
    if position.step < position.steps:
        # Features that tell only a few classes apart would pass for a collapse.
        log = RunLog(folder, [], save_every=None, checks_health=False)
        run_loop(trainer, position, log)
        log.save(trainer, position)

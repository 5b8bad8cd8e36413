"""`distill`: a fitted model answers for the images, and a small network learns from it."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabel.augment.views import Augmentation, ViewSpec
from fewlabel.classify.alarm import with_alarm
from fewlabel.data.cache.decoded import decode_once
from fewlabel.data.cache.stream import StreamedImages
from fewlabel.data.images.origins import Images
from fewlabel.data.images.source import class_numbers
from fewlabel.data.images.survey import cached_side, survey
from fewlabel.data.scan import first
from fewlabel.errors import InputError, counted
from fewlabel.features.extract import Features, embed_images, seconds_per_image
from fewlabel.features.pacing import read_until
from fewlabel.features.store import FeatureStore
from fewlabel.losses.numerics import eigenpairs, unit
from fewlabel.methods.distillation import Distillation
from fewlabel.models.bundle import Bundle, save_bundle
from fewlabel.models.classifier import Classifier
from fewlabel.models.encoder import Encoder
from fewlabel.recipes.recipe import recipe_from
from fewlabel.results import Estimate, wilson
from fewlabel.runtime.budget import Length
from fewlabel.runtime.process_group import current_group, on_first
from fewlabel.runtime.progress import say
from fewlabel.storage.plan import TuningPlan
from fewlabel.storage.record import Training
from fewlabel.storage.training_run import TrainingRun
from fewlabel.train.optimizer import OptimizerSettings
from fewlabel.train.trainer import Trainer

FEWEST_IMAGES = 20
_TEACHER_SHARE = 0.3  # of the budget, for images that it has not read before
_HELD_OUT, _MOST_HELD_OUT = 10, 1000  # one image in so many measures the agreement
_CLASSIFIER_IMAGES, _CLASSIFIER_SECONDS = 3000, 15.0
_ALARM_IMAGES = 400  # few, so that many of them are held-out ones
_ALARM_DIRECTIONS = 128  # with all of them, the alarm would outweigh the network
_DIRECTIONS, _BATCH_SIZE, _MAX_EPOCHS = 128, 64, 100
_LARGEST_SIZE, _SIZE_STEP = 128, 32
_OPTIMIZER = OptimizerSettings(learning_rate=2e-3, weight_decay=0.01, warmup_fraction=0.05)
# Mild, since each view must deserve the answer that the whole image got.
_CROP_AREA = (0.6, 1.0)
_PENALTY, _ROUNDS = 0.003, 60  # of the student's classifier
_UNTRAINED_IMAGES, _FOLDS = 1000, 10  # for a student that learns only a classifier


@dataclass(frozen=True)
class Lesson:
    """What the teacher made of the images, in an order whose first part is an even sample."""

    images: Images
    features: Tensor  # [N, D]
    answers: Tensor  # [N, classes]
    held_out: int  # the first so many are never learnt from

    @property
    def taught(self) -> Images:
        return {name: self.images[name] for name in [*self.images][self.held_out :]}


@dataclass(frozen=True)
class Distilled:
    student: Bundle
    agreement: Estimate
    speed_up: float
    lesson: Lesson
    training: Training
    notes: list[str]


def student_size(teacher: Bundle) -> int:
    return min(_LARGEST_SIZE, _SIZE_STEP * max(2, math.ceil(teacher.image_size / _SIZE_STEP)))


def flips_of(recipe: dict[str, object] | None) -> Augmentation:
    """Crops, with the flips and turns that the teacher's run found harmless, if it has a recipe."""
    known = recipe_from(recipe).augment if recipe else Augmentation(horizontal_flip=0)
    return known.model_copy(update={"crop_area": _CROP_AREA, "crops_only": True})


def distill(
    teacher: Bundle,
    student: Bundle,
    images: Images,
    augmentation: Augmentation,
    length: Length,
    seed: int,
    run: TrainingRun,
) -> Distilled:
    assert teacher.classifier
    hardware = run.store.hardware
    lesson, plan = _ask_teacher(teacher, student, images, length, run)
    teacher_seconds, student_seconds = current_group().from_first(
        [seconds_per_image(each, hardware) for each in (teacher, student)]
    )
    judged = first(lesson.images, lesson.held_out + _CLASSIFIER_IMAGES)
    after = _CLASSIFIER_SECONDS + 2 * student_seconds * len(judged) / current_group().size
    deadline = length.budget.at(1) - min(after, length.budget.seconds / 4) if length.timed else None
    view = ViewSpec(plan.image_size, augmentation)
    learnt = run.once(partial(_train, student, lesson, plan, view, deadline, seed, run))

    found = embed_images(learnt.bundle, judged, hardware, run.store.skipped)
    classifier, agreement = _fit_classifier(found, lesson, teacher.classifier)
    notes = []
    if teacher.classifier.relies_on_patterns(teacher.encoder.pattern_count):
        notes.append(_require_faults_learnt(classifier, found, lesson))
    return Distilled(
        replace(learnt.bundle, classifier=classifier),
        agreement,
        teacher_seconds / student_seconds,
        lesson,
        learnt.training,
        notes,
    )


def _require_faults_learnt(student: Classifier, found: Features, lesson: Lesson) -> str:
    """Always answering the commonest class agrees well too, so the others are counted apart."""
    answers, features = lesson.answers.argmax(dim=1), found.by_name()
    usual = int(answers.mode().values)
    held = zip(lesson.images, answers[: lesson.held_out].tolist(), strict=False)
    agrees = [
        int(student.logits(features[name][None]).argmax()) == answer
        for name, answer in held
        if answer != usual and name in features
    ]
    counts = (
        f"Of {counted(len(agrees), 'held-out image')} that the teacher does not take for "
        f"{student.classes[usual]!r}, the student gave its answer for {sum(agrees):,}."
    )
    if sum(agrees) <= len(agrees) / 2:
        raise InputError(
            f"{counts} So it has not been shown to find the teacher's small patterns, and was not "
            "saved. Give more images, a longer --budget or a larger --image-size, and another "
            "--out; or use the teacher, with `export --int8`."
        )
    return counts


def distill_classifier(
    teacher: Bundle, student: Bundle, images: Images, store: FeatureStore
) -> tuple[Bundle, Estimate]:
    """`distill` with no steps: the student with a classifier, and its agreement with the teacher.

    The network learns nothing, so each image can be held out in turn, which a small run needs.
    """
    assert teacher.classifier
    images, classes = first(images, _UNTRAINED_IMAGES), teacher.classifier.classes
    say(f"Fitting one network to the model's answers for {counted(len(images), 'image')}.")
    read = store.read(teacher, images)
    if (count := len(read.names)) < 2:
        raise InputError("One image is too few to learn the model's answers. Give more --images.")
    answers = teacher.classifier.probabilities(read.features)
    readable = {name: images[name] for name in read.names}
    features = embed_images(student, readable, store.hardware, store.skipped).features
    agreeing = 0
    for fold in range(min(_FOLDS, count)):
        held = torch.arange(count) % _FOLDS == fold
        without = _fit_to_answers(features[~held], answers[~held], classes)
        agreeing += _count_agreeing(without, features[held], answers[held])
    classifier = _fit_to_answers(features, answers, classes)
    return replace(student, classifier=classifier), wilson(agreeing / count, count)


def _ask_teacher(
    teacher: Bundle, student: Bundle, images: Images, length: Length, run: TrainingRun
) -> tuple[Lesson, TuningPlan]:
    """A resumed run asks for the same images, which the feature store mostly still has."""
    assert teacher.classifier
    store, plan = run.store, run.folder.record.tuning
    say(f"The teacher is labelling up to {len(images):,} images.")
    if plan:
        count = plan.image_count
    else:
        deadline = length.budget.at(_TEACHER_SHARE)
        found = read_until(store, teacher, images, deadline, least=2 * FEWEST_IMAGES)
        read = {*found.names, *store.skipped}
        count = next((n for n, name in enumerate(images) if name not in read), len(images))
    found = store.read(teacher, first(images, count))
    if len(found.names) < FEWEST_IMAGES:
        raise InputError(
            f"A student needs at least {FEWEST_IMAGES} readable images, and IMAGES has "
            f"{len(found.names)}. Give the collection that the model was fitted on."
        )
    held_out = min(len(found.names) // _HELD_OUT, _MOST_HELD_OUT)
    answers = teacher.classifier.probabilities(found.features)
    lesson = Lesson({n: images[n] for n in found.names}, found.features, answers, held_out)
    if not plan:
        taught, size = len(found.names) - held_out, student.image_size
        batch_size = min(_BATCH_SIZE, taught)
        plan = TuningPlan(
            image_size=size,
            cached_side=cached_side(size, survey(images, student.bands).short_edge),
            image_count=count,
            batch_size=batch_size,
            steps=length.steps or _MAX_EPOCHS * (taught // batch_size),  # a deadline revises it
        )
        run.folder.save_stage(tuning=plan)
    return lesson, plan


def _train(
    student: Bundle,
    lesson: Lesson,
    plan: TuningPlan,
    view: ViewSpec,
    deadline: float | None,
    seed: int,
    run: TrainingRun,
) -> Training:
    taught, side, bands = lesson.taught, plan.cached_side, student.bands
    rows, skipped = {name: row for row, name in enumerate(lesson.images)}, run.store.skipped
    pixels = decode_once(taught, side=side, skipped=skipped, numbers=rows, bands=bands)
    torch.manual_seed(seed)
    directions = on_first(_main_directions)(lesson.features)
    # A pretrained ViT would forget what it knows at a convnet's rate.
    slowing = student.encoder.finetuning_rate / Encoder.finetuning_rate
    settings = _OPTIMIZER.model_copy(update={"encoder_rate_factor": slowing})
    trainer = Trainer(
        Distillation(student.encoder.requires_grad_(True), view, lesson.answers, directions),
        pixels or StreamedImages(taught, side, class_numbers(taught, rows), bands),
        preprocessing=student.preprocessing,
        settings=settings,
        hardware=run.store.hardware,
        batch_size=plan.batch_size,
        seed=seed,
    )
    return run.take_steps(
        trainer,
        settings.model_dump(),
        plan.steps,
        title=f"the student on {len(taught):,} images: {plan.image_size} px, ",
        skipped=dict(skipped),
        save=partial(save_bundle, student, run.destination),
        deadline=deadline,
        max_epochs=_MAX_EPOCHS,
    )


def _main_directions(features: Tensor) -> Tensor:
    centred = features - features.mean(dim=0)
    return unit(centred @ eigenpairs(centred.T @ centred)[1][:, -_DIRECTIONS:])


@on_first
def _fit_classifier(
    found: Features, lesson: Lesson, teacher: Classifier
) -> tuple[Classifier, Estimate]:
    """The student's own, and how often it gives the teacher's answer on the held-out images."""
    places = {name: row for row, name in enumerate(lesson.images)}
    rows = torch.tensor([places[name] for name in found.names])
    features, answers, held = found.features, lesson.answers[rows], rows < lesson.held_out
    classifier = _fit_to_answers(features[~held], answers[~held], teacher.classes)
    agreeing, count = _count_agreeing(classifier, features[held], answers[held]), int(held.sum())
    # The held-out images come first: the alarm must know how new images look to the student.
    classifier = with_alarm(classifier, features[:_ALARM_IMAGES], directions=_ALARM_DIRECTIONS)
    return classifier, wilson(agreeing / count, count)


def _count_agreeing(classifier: Classifier, features: Tensor, answers: Tensor) -> int:
    return int((classifier.logits(features).argmax(dim=1) == answers.argmax(dim=1)).sum())


@torch.enable_grad()
def _fit_to_answers(features: Tensor, answers: Tensor, classes: tuple[str, ...]) -> Classifier:
    """Logistic regression on soft targets, which scikit-learn does not take."""
    mean = features.mean(dim=0)
    vectors = unit(features - mean)
    weight = torch.zeros(len(classes), len(mean), requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=_ROUNDS, line_search_fn="strong_wolfe")

    def loss() -> float:
        optimizer.zero_grad()
        fit = F.cross_entropy(vectors @ weight.T, answers, reduction="sum")
        (total := fit + _PENALTY / 2 * weight.square().sum()).backward()
        return float(total.detach())

    optimizer.step(loss)
    return Classifier(classes, mean, weight.detach())

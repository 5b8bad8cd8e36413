"""`audit`: each class's share of a collection, the model's accuracy there, and drift."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabel.classify import shares
from fewlabel.commands import report
from fewlabel.commands.summaries import interval, skipped_summary
from fewlabel.data.columns import CONFIRMED_TOGETHER, SUGGESTED
from fewlabel.data.images.origins import Images
from fewlabel.data.labels.labelled import Labelled, read_labels
from fewlabel.data.labels.values import as_known
from fewlabel.data.scan import scan
from fewlabel.data.scenes.areas import areas
from fewlabel.data.scenes.grid import empty_windows, tiling_of
from fewlabel.errors import InputError, counted, first_line, some_of
from fewlabel.features.answers import Answered, answer_images, from_features
from fewlabel.features.digests import digests
from fewlabel.features.predict import classifier_of
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import Bundle, load_bundle, ready_for
from fewlabel.models.classifier import Classifier
from fewlabel.options.applying import AuditOptions, ReportOptions
from fewlabel.results import AuditResult, Estimate, Share, skipped_list
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.run_files import REPORT
from fewlabel.storage.evidence import Audit, today, write_audit
from fewlabel.storage.record import read_record
from fewlabel.tasks import task_for

_SMALLEST_SAMPLE = 10
_DRAW_A_SAMPLE = "fewlabel suggest RUN IMAGES --audit -n 100 --out sample.csv"


def run(options: AuditOptions) -> AuditResult:
    bundle, source = load_bundle(options.run), options.images
    classifier = classifier_of(bundle)
    task_for(classifier.syntax).require("audit")
    takes_embeddings = bundle.encoder.takes_embeddings
    tiling = options.tiling(bundle.tiling)
    images = scan(
        source, path_column=options.path_column, or_embeddings=takes_embeddings, tiling=tiling
    )
    labelled = Labelled({}, {})
    if options.labels is not None:
        labelled = read_labels(options.labels, images, source, options.columns)
        _require_sample_of(labelled, set(images), classifier)
    store = FeatureStore(select_hardware(options.device, options.precision))
    bundle = ready_for(bundle, images)
    answered = _answers(store, bundle, classifier, images)
    labelled = labelled.only(name for name in answered.names if name in labelled.labels)
    was_learnt = classifier.was_labelled(digests(bundle, labelled.images).values())
    sampled, notes = _sample(classifier, answered, labelled, was_learnt)
    sizes = areas({name: images[name] for name in answered.names})
    found, accuracy = _measure(classifier, answered, labelled, sampled, sizes)
    unfamiliar = answered.unfamiliar
    drifted = classifier.alarm.has_drifted(unfamiliar) if classifier.alarm else None
    result = AuditResult(
        len(answered.names),
        found,
        accuracy,
        int(sampled.sum()),
        int(unfamiliar.sum()),
        drifted,
        [*notes, *_notes(classifier, found, has_sample=bool(accuracy), drifted=drifted)],
        skipped_list(store.skipped),
        by_area=bool(sizes),
        empty_windows=empty_windows(images),
    )
    return replace(result, notes=[*result.notes, *_add_to_report(result, options)])


@on_first
def _add_to_report(result: AuditResult, options: AuditOptions) -> list[str]:
    """Keep what a sample measured in the run's folder, and write its report again."""
    folder, source = options.run, options.images
    try:
        if not (result.accuracy and result.sample and (record := read_record(folder))):
            return []
        collection = source.resolve().name if isinstance(source, Path) else "a batch in memory"
        figures = result.images, result.sample, result.accuracy, result.shares, result.by_area
        write_audit(folder, Audit(record.data, today(), collection, *figures))
        if not (folder / REPORT).exists():
            return []
        report.run(ReportOptions(run=folder, device=options.device, precision=options.precision))
    except (OSError, InputError) as error:  # the run may be read-only, or its images gone
        return [f"These figures are not in the run's report: {first_line(error)}"]
    return [f"These figures are now in {folder / REPORT}."]


def _answers(
    store: FeatureStore, bundle: Bundle, classifier: Classifier, images: Images
) -> Answered:
    """Features are stored, for `suggest --audit`. A scene has too many, so only its answers are."""
    if tiling_of(images):
        return answer_images(store, bundle, classifier, images)
    return from_features(classifier, store.read(bundle, images))


def _require_sample_of(labelled: Labelled, names: set[str], classifier: Classifier) -> None:
    if not labelled:
        raise InputError("--labels has no label yet. Fill in its column label, or leave it out.")
    if outside := sorted(labelled.images.keys() - names):
        raise InputError(
            f"The sample must be drawn from IMAGES, and {outside[0]!r} is not there. "
            f"Draw one with: {_DRAW_A_SAMPLE}"
        )
    classes = classifier.classes
    if not any(as_known(name, classes) in classes for name in labelled.counts()):
        raise InputError(
            f"The sample's classes ({some_of(labelled.counts())}) match none of the model's "
            f"({some_of(classes)}). Spell them alike."
        )


def _sample(
    classifier: Classifier, answered: Answered, labelled: Labelled, was_learnt: Tensor
) -> tuple[Tensor, list[str]]:
    """Which images' labels [N] can stand for the others, with notes on those that cannot."""
    names, notes = answered.names, []
    ways = labelled.how_chosen(names)
    has_label = torch.tensor([name in labelled.labels for name in names])
    picked = torch.tensor([how in (SUGGESTED, CONFIRMED_TOGETHER) for how in ways])
    learnt = torch.zeros_like(has_label)
    learnt[has_label] = was_learnt
    sampled = has_label & ~picked & ~learnt
    if apart := int((has_label & ~sampled).sum()):
        notes.append(
            f"{counted(apart, 'label')} cannot stand for other images, since the model learnt "
            "from them or they were suggested."
        )
    if has_label.all():
        return sampled, notes
    if 0 < sampled.sum() < _SMALLEST_SAMPLE:
        notes.append(f"A sample of under {_SMALLEST_SAMPLE} labels is too small to use.")
        return torch.zeros_like(sampled), notes
    if unknown := sum(not ways[row] for row in sampled.nonzero()[:, 0].tolist()):
        # Images that were left out of the draw, by being picked, are not missed in the sample.
        among = sampled | ~has_label
        odd = shares.unevenly_drawn(answered.probabilities[among], sampled[among])
        if odd is not None:
            raise InputError(
                "These labels are not a random sample of IMAGES, so they would give wrong figures: "
                f"chance cannot explain how many of them look like {classifier.classes[odd]!r}. "
                f"Draw a sample with: {_DRAW_A_SAMPLE}"
            )
        notes.append(
            f"The column chosen does not say how {counted(unknown, 'labelled image')} got into "
            "the sample. The intervals hold only if that was by chance."
        )
    return sampled, notes


def _measure(
    classifier: Classifier,
    answered: Answered,
    labelled: Labelled,
    sampled: Tensor,
    sizes: list[float] | None,
) -> tuple[dict[str, Share], Estimate | None]:
    classes, probabilities = classifier.classes, answered.probabilities
    weights = torch.tensor(sizes, dtype=torch.float64) if sizes else None
    if not sampled.any() and len(labelled) < len(answered.names):
        found = shares.from_predictions(probabilities, classifier.held_out, weights)
        return dict(zip(classes, found, strict=True)), None
    labels = {name: as_known(label, classes) for name, label in labelled.labels.items()}
    numbers = {name: n for n, name in enumerate(dict.fromkeys([*classes, *labels.values()]))}
    truth = torch.tensor([numbers[labels[n]] if n in labels else -1 for n in answered.names])
    probabilities = F.pad(probabilities, (0, len(numbers) - len(classes)))
    found, accuracy = shares.from_sample(probabilities, truth, sampled, weights)
    return dict(zip(numbers, found, strict=True)), accuracy


def _notes(
    classifier: Classifier, found: dict[str, Share], *, has_sample: bool, drifted: bool | None
) -> Iterator[str]:
    if new := [name for name in found if name not in classifier.classes]:
        yield f"The model has no class {some_of(new)}, so it gets all of those images wrong."
    if drifted is None:
        yield "This model cannot tell unfamiliar images. Fit it again, on more images."
    elif drifted:
        holds = "" if has_sample else " Until a sample is labelled, the intervals do not hold."
        yield f"Warning: these images have drifted from those that the model learnt from.{holds}"
    if not classifier.held_out and not has_sample:
        yield "This model keeps no record of its errors, so only a sample can give intervals."
    if classifier.label_digests is None and has_sample:
        yield "This model keeps no record of its labels. None of them may be in the sample."
    if not has_sample:
        yield (
            "To measure the accuracy and correct the shares, label a sample and give it as "
            f"--labels:\n  {_DRAW_A_SAMPLE}"
        )


def summary(result: AuditResult, options: AuditOptions) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    basis = f"a sample of {result.sample:,}" if result.sample else "the model alone"
    whole = counted(result.images, "image")
    if result.by_area:
        whole = f"area of {counted(result.images, 'window')}"
    yield f"Shares of the {whole}, with 95% intervals, from {basis}:"
    for name, own in sorted(result.shares.items(), key=lambda entry: -entry[1].share):
        yield f"  {name}: {own.share:.1%} ({own.low:.1%} to {own.high:.1%})"
    if result.accuracy:
        yield f"Accuracy: {interval(result.accuracy)}"
    if result.drifted is not None:
        sign = "" if result.drifted else ", which shows no drift"
        yield f"Unfamiliar images: {result.unfamiliar / result.images:.1%}{sign}."
    yield from result.notes

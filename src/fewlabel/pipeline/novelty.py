"""A model from the labels of one class. It answers that class, or `ANOMALOUS`.

Unlabelled images may be anomalous, so nothing is learnt from them and no index is needed. Every
figure that sets the threshold is of an image that was compared with the others alone.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fewlabel.classify.alarm import alarm_for_one_class
from fewlabel.classify.final import FittedClassifier
from fewlabel.classify.retrieval import numbered
from fewlabel.data.images.bands import Bands
from fewlabel.data.images.origins import Images, are_embeddings
from fewlabel.data.label_syntax import ANOMALOUS
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import InputError, counted
from fewlabel.features.extract import Features, encoder_inputs, inference_batch_size
from fewlabel.features.pacing import in_chunks
from fewlabel.features.store import FeatureStore
from fewlabel.index.backbones import load_backbones
from fewlabel.index.planner import LABELS_SHARE
from fewlabel.models.bundle import Bundle, for_embeddings
from fewlabel.models.classifier import NoveltyClassifier
from fewlabel.models.joined import Ensemble
from fewlabel.models.memory import Comparing, distances, novelty, outputs_and_patches
from fewlabel.models.patterns import in_best_patches
from fewlabel.pipeline.label_step import Fitted
from fewlabel.recipes.settings import RunSettings
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import on_first

_FEWEST_IMAGES, _ALWAYS_READ, _MOST_IMAGES = 5, 20, 500
_MOST_FOLDS = 25
_MEMORY = 8192  # patches; comparing with these takes a tenth of the default encoders' time


def fit_one_class(
    labelled: Labelled, bands: Bands, settings: RunSettings, store: FeatureStore
) -> tuple[Bundle, Fitted]:
    """The model without its classifier, and that."""
    (name,) = labelled.counts()
    if name == ANOMALOUS:
        raise InputError(f"Every label is {name!r}. Label normal images, under another name.")
    if settings.must_tune and settings.length.trains:
        raise InputError(
            f"The labels have only one class, {name!r}, and a model of one class is not trained. "
            "Label images of at least two classes; or else give pretrained weights as --init, "
            "such as a run of `pretrain`, and no --steps, --epochs, --method or --recipe."
        )
    labelled = labelled.first(_MOST_IMAGES)
    _folds(labelled)  # refuse too few before any work
    if are_embeddings(labelled.images):
        model, patches = for_embeddings(labelled.images), list[Tensor]()
        found = store.read(model, labelled.images)
    else:
        backbones = load_backbones(settings, labelled.images, bands)
        model = backbones.frozen.at_size(backbones.long_edge(backbones.sizes[-1]))
        found, patches, skipped = _remember(model, labelled, settings, store.hardware)
        store.skipped.update(skipped)
    labelled, width = labelled.only(found.names), found.features.shape[1]
    alarm, suspects = on_first(alarm_for_one_class)(
        found.features, _folds(labelled), direct=int(bool(patches))
    )
    if isinstance(model.encoder, Ensemble):
        trusted = [own for row, own in enumerate(patches) if row not in dict(suspects)]
        encoder = Comparing.of(model.encoder, trusted, model.image_size, width)
        model = model.with_encoder(encoder, encoder.spec)
    classifier = NoveltyClassifier.of(name, alarm, width)
    doubts = [(row, ANOMALOUS, chance) for row, chance in suspects]
    judged = FittedClassifier(classifier, labelled.counts(), unlabelled=0, random=0, doubts=doubts)
    return model, Fitted(labelled, judged, votes=[])


def _folds(labelled: Labelled) -> Tensor:
    """A number for each image. Those that share one are held out together."""
    names = list(labelled.images)
    originals = [labelled.copies.get(name, name) for name in names]
    if len(distinct := sorted(set(originals))) < _FEWEST_IMAGES:
        raise InputError(
            f"The labels have only one class, {next(iter(labelled.counts()))!r}, in "
            f"{counted(len(distinct), 'distinct, readable image')}. Label images of at least two "
            f"classes or, to find anomalies, at least {_FEWEST_IMAGES} normal ones."
        )
    groups = labelled.related(names) or names
    if len(set(groups)) >= _FEWEST_IMAGES:
        return numbered(groups) % _MOST_FOLDS
    # Neighbouring windows and frames have neighbouring names, so runs of those stand in for groups.
    runs = {name: place * _FEWEST_IMAGES // len(distinct) for place, name in enumerate(distinct)}
    return torch.tensor([runs[name] for name in originals])


@on_first
@torch.no_grad()
def _remember(
    frozen: Bundle, labelled: Labelled, settings: RunSettings, hardware: Hardware
) -> tuple[Features, list[Tensor], dict[str, str]]:
    """Each image's features if it were new, its patches to remember, and why any were skipped."""
    skipped, budget = dict[str, str](), settings.length.budget
    left = LABELS_SHARE * budget.seconds  # and each image is then compared, which takes less
    size = inference_batch_size(frozen.image_size, hardware)
    chunks = in_chunks(
        [*labelled.images.items()],
        size,
        lambda *_: left - budget.spent(),
        least=_ALWAYS_READ,
        title="Reading",
    )
    read = {n: own for chunk in chunks for n, own in _read(frozen, dict(chunk), hardware, skipped)}
    folds = _folds(labelled.only(read))
    outputs, patches = (torch.stack(parts) for parts in zip(*read.values(), strict=True))
    if not patches.numel():
        return Features([*read], outputs), [], skipped
    kept = _worth_remembering(patches, hardware.device)
    memory, owners = torch.cat(kept), folds.repeat_interleave(torch.tensor([*map(len, kept)]))
    novel = [
        in_best_patches(novelty(distances(own[None].to(memory), memory[owners != fold])))
        for own, fold in zip(patches, folds, strict=True)
    ]
    features = torch.cat([outputs, torch.cat(novel).cpu()], dim=1)
    return Features([*read], features), [own.cpu() for own in kept], skipped


def _read(
    frozen: Bundle, images: Images, hardware: Hardware, skipped: dict[str, str]
) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    """Each readable image's outputs and patches."""
    ensemble = frozen.encoder.to(hardware.device).eval()
    assert isinstance(ensemble, Ensemble)
    for names, pixels in encoder_inputs(frozen, images, hardware, skipped):
        with replace(hardware, float16=False).autocast():  # which could overflow
            outputs, patches = outputs_and_patches(ensemble, pixels)
        yield from zip(names, zip(outputs.cpu(), patches.half().cpu(), strict=True), strict=True)


def _worth_remembering(patches: Tensor, device: torch.device) -> list[Tensor]:
    """Of each image's `patches` [images, N, D], those that are least like the ones before.

    The first images give more than their share, so that what is common is there too.
    """
    kept, (images, each, _) = list[Tensor](), patches.shape
    room = max(_MEMORY, 8 * each)
    for number, stored in enumerate(patches):
        own, share = stored.to(device).float(), (room - sum(map(len, kept))) // (images - number)
        if (count := max(share, each // (number + 1), 1)) < each:
            own = own[distances(own, torch.cat(kept)).topk(count).indices]
        kept.append(own)
    return kept

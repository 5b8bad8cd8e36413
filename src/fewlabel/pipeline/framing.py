"""Choosing what the encoder sees of a wide or tall image: its central square, or all of it."""

from dataclasses import replace

from fewlabel.classify.retrieval import is_clearly_better, retrieval_map
from fewlabel.data.images.origins import are_embeddings
from fewlabel.data.images.survey import elongation
from fewlabel.data.labels.labelled import Labelled
from fewlabel.features.store import FeatureStore
from fewlabel.index.backbones import Start
from fewlabel.pipeline.planning import trial_sample
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.storage.record import RunFolder

_NEARLY_SQUARE = 1.15  # the long edge over the short one
_MOSTLY_UNSEEN = 2.0  # from here on, the central square misses over half of the image


def choose_framing(
    start: Start, labelled: Labelled, store: FeatureStore, folder: RunFolder
) -> Start:
    """The start with the framing that serves the labels better. A resumed run keeps its own.

    So does a joined model that is only given new labels: its whitening was learnt in that framing.
    """
    record = folder.record
    if record.whole is not None:
        return replace(start, whole=record.whole)
    is_joined = start.pretrained and start.pretrained.members
    if record.recipe or is_joined or are_embeddings(labelled.images):
        return start
    if (ratio := elongation(labelled.images, start.bands)) < _NEARLY_SQUARE:
        return start
    whole = _is_whole_better(start, trial_sample(labelled), store, ratio)
    folder.save_stage(whole=whole)
    if whole:
        say("The encoder sees the whole of each image, squeezed into a square.")
    else:
        say("The encoder sees each image's central square; the whole served the labels no better.")
    return replace(start, whole=whole)


def _is_whole_better(start: Start, labelled: Labelled, store: FeatureStore, ratio: float) -> bool:
    """A default framing follows from the start and the `ratio` of the images' edges.

    It stays unless the labels show the other one to be clearly better.
    """
    is_fitted = start.pretrained and start.pretrained.classifier
    whole_by_default = start.whole or (not is_fitted and ratio >= _MOSTLY_UNSEEN)
    bundle = start.at(start.sizes[0])
    plain = store.read(bundle.framed(whole=whole_by_default), labelled.images)
    other = store.read(bundle.framed(whole=not whole_by_default), labelled.only(plain.names).images)
    labels, groups = labelled.classes_of(plain.names), labelled.related(plain.names)
    if on_first(retrieval_map)(plain.features, labels, groups) is None:  # no pairs to judge by
        return whole_by_default
    if on_first(is_clearly_better)(other.features, plain.features, labels, groups):
        return not whole_by_default
    return whole_by_default

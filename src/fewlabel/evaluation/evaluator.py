"""Scoring encoders by one protocol, on two folders of class folders."""

from functools import cached_property
from pathlib import Path

from fewlabel.data.images.band_statistics import measure_bands
from fewlabel.data.images.fingerprints import content_digest
from fewlabel.data.images.survey import decode_sample
from fewlabel.data.labels.labelled import (
    read_class_folders,
    require_two_classes,
    unknown_class_notes,
)
from fewlabel.evaluation.context import ProtocolContext
from fewlabel.evaluation.protocols import score
from fewlabel.evaluation.subsets import choose_subsets, hold_out
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import Bundle
from fewlabel.options.comparing import ProtocolOptions
from fewlabel.results import EvaluateResult, skipped_list
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say


class Evaluator:
    """Checks the folders and draws the labels once, so that every model meets the same ones."""

    def __init__(self, train_folder: Path, test_folder: Path, asked: ProtocolOptions) -> None:
        train = read_class_folders(train_folder, split="train").under(f"{train_folder.as_posix()}/")
        self.test = read_class_folders(test_folder, split="test").under(
            f"{test_folder.as_posix()}/"
        )
        require_two_classes(train, train_folder)
        for note in unknown_class_notes(self.test, train, test_folder):
            say(note)
        if shared := len(set(train.images.values()) & set(self.test.images.values())):
            say(f"Warning: {shared:,} test images are also in --train, so the scores are too high.")
        self._train = train.images
        self.bands = measure_bands(train.images, asked.bands, stack=asked.stack)
        # Refuse an unreadable set before training.
        decode_sample(self.test.images, self.bands, side=8, count=1)
        self.asked, self.skipped = asked, dict[str, str]()
        self.subsets = choose_subsets(train, asked, self.bands, self.skipped)
        for subsets in self.subsets:
            for number, draw in enumerate(subsets.draws):
                require_two_classes(draw, subsets.files[number] if subsets.files else train_folder)
                if asked.validates:
                    hold_out(draw, seed=asked.seed)

    @cached_property
    def test_digest(self) -> str:
        """It changes with the test images and their labels, but not with their folder."""
        return repr((list(self.test.labels.values()), on_first(content_digest)(self.test.images)))

    def evaluate(
        self, model: Bundle, hardware: Hardware, checkpoints: Path | None = None
    ) -> EvaluateResult:
        bundle = model.for_bands(self.bands, self._train, self.asked.stack)
        bundle = bundle.at_size(self.asked.image_size)
        store = FeatureStore(hardware)
        store.skipped.update(self.skipped)
        context = ProtocolContext(bundle, self.test.images, self.asked, store, checkpoints)
        scores = [score(context, subsets, self.test) for subsets in self.subsets]
        tested = len(self.test.images.keys() - store.skipped.keys())
        return EvaluateResult(
            self.asked.protocol,
            scores,
            tested,
            bundle.image_size,
            skipped_list(store.skipped),
            bundle.uses_labels or bundle.encoder.learnt_from_labels,
        )

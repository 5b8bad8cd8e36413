"""`fit`: an index from the images alone, and then a classifier from the labels."""

import time
from dataclasses import dataclass, replace

import torch

from fewlabel.data.label_syntax import NORMAL_OR_NOT
from fewlabel.data.labels.labelled import Labelled
from fewlabel.features.digests import digests
from fewlabel.features.extract import Features
from fewlabel.features.pacing import read_until
from fewlabel.index.build import build_index
from fewlabel.index.index import Index
from fewlabel.index.planner import Afterwards, report_seconds
from fewlabel.models.bundle import Bundle
from fewlabel.options.learning import FitOptions
from fewlabel.pipeline.class_patterns import images_to_read, with_class_patterns
from fewlabel.pipeline.label_step import Fitted, fit_labels
from fewlabel.pipeline.novelty import fit_one_class
from fewlabel.pipeline.outputs import save_fit_result
from fewlabel.pipeline.run import Run
from fewlabel.pipeline.scoring import Candidate, on_labels_alone, score_on_test
from fewlabel.recipes.build import random_start
from fewlabel.results import FitResult
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import LEARNT_MODEL
from fewlabel.storage.training_run import TrainingRun
from fewlabel.tasks.novelty import what_one_class_gives

_LEAST_LABELS = 20  # of each class, that are read however short the budget


@dataclass(frozen=True)
class Finished:
    result: FitResult
    model: Bundle
    collection: Features | None  # the rows of any index, for the report


def fit(run: Run, labels: Labelled, options: FitOptions) -> Finished:
    inputs, store, budget = run.inputs, run.store, run.settings.length.budget
    ends = budget.at(1) - report_seconds(budget.seconds) * options.report
    start = collection = None
    if labels.syntax == NORMAL_OR_NOT:
        say(what_one_class_gives(labels))
        model, fitted = fit_one_class(labels, inputs.bands, run.settings, store)
        model = _saved(run, model, fitted)
    else:
        index = _index(run, labels, options)
        labelled = _within_budget(index, labels, ends, has_test=bool(inputs.test))
        index = with_class_patterns(index, inputs.images, labelled, run.folder.record.reading)
        say(f"Fitting the classifier on {len(labelled):,} labels.")
        fitted = fit_labels(index, labelled, weights=options.class_weights, seed=options.seed)
        model, collection = _saved(run, index.model, fitted), Features(index.names, index.features)
        start = _start(run, index, fitted.labelled, options)
    assert model.classifier
    candidate = Candidate(model, model.classifier, fitted.judged.estimate)
    tested = score_on_test(store.exact(), candidate, start, inputs.test, ends)
    return Finished(save_fit_result(run, model, fitted, tested), model, collection)


def _index(run: Run, labels: Labelled, options: FitOptions) -> Index:
    inputs, folder = run.inputs, run.folder
    later = len(inputs.test or ()) + images_to_read(labels)
    afterwards = Afterwards(len(labels), len(labels.counts()), later, options.report)
    training = TrainingRun(folder, folder.path / LEARNT_MODEL, run.store, options, options.compile)
    return build_index(inputs.images, inputs.bands, run.settings, training, afterwards)


def _saved(run: Run, model: Bundle, fitted: Fitted) -> Bundle:
    known = torch.tensor([*digests(model, fitted.labelled.images).values()])
    model = replace(model, classifier=replace(fitted.judged.classifier, label_digests=known))
    run.folder.save_model(model)
    return model


def _within_budget(index: Index, labels: Labelled, ends: float, *, has_test: bool) -> Labelled:
    """All the labels or, if their images cannot be read in time, as many of each class."""
    if not (lacking := index.lacking(labels.images)):
        return labels
    deadline = ends - (ends - time.monotonic()) / 3 if has_test and ends < float("inf") else ends
    least = _LEAST_LABELS * len(labels.counts())
    read = read_until(index.store, index.model, lacking, deadline, least=least, may_be_empty=True)
    unread = lacking.keys() - read.names - index.store.skipped.keys()
    return labels.only(name for name in labels.images if name not in unread)


def _start(run: Run, index: Index, labelled: Labelled, options: FitOptions) -> Candidate | None:
    """The encoder that the run began with, as it was. Embeddings have none."""
    model, settings = index.model, run.settings
    if not model.members:
        return None
    if settings.init:  # its frozen output is the index's second space
        whitened, output = model.encoder.voting_widths[:2]
        found, columns = index.read(labelled.images), slice(whitened, whitened + output)
    else:
        untrained = random_start(
            settings.recipe.architecture,
            image_size=model.image_size,
            seed=options.seed,
            bands=model.bands,
        )
        model = model.with_encoder(untrained.encoder, untrained.spec)
        found, columns = run.store.read(model, labelled.images), slice(None)
    return on_labels_alone(
        model, found, labelled, weights=options.class_weights, seed=options.seed, columns=columns
    )

"""`fit`: learn from all the images, then fit a classifier on what serves the labels best."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import Collapsed
from fewlabel.features.digests import digests
from fewlabel.features.store import FeatureStore
from fewlabel.index.adapt import tune_encoder
from fewlabel.index.backbones import load_start
from fewlabel.models.bundle import Bundle, save_bundle
from fewlabel.options.learning import FitOptions
from fewlabel.pipeline.framing import choose_framing
from fewlabel.pipeline.joining import join_encoders
from fewlabel.pipeline.last_block import learn_last_block
from fewlabel.pipeline.outputs import save_fit_result
from fewlabel.pipeline.planning import plan_run
from fewlabel.pipeline.run import Run
from fewlabel.pipeline.scoring import (
    Estimated,
    fit_classifier,
    fit_plain,
    read_unlabelled,
    score_on_test,
    select_encoder,
)
from fewlabel.results import FitResult
from fewlabel.runtime.run_files import LEARNT_MODEL
from fewlabel.storage.training_run import Learnt, TrainingRun


def fit(run: Run, labels: Labelled, options: FitOptions) -> FitResult:
    inputs, folder, store = run.inputs, run.folder, run.store
    weights, seed = options.class_weights, options.seed

    start = choose_framing(load_start(run.settings, inputs, seed), labels, store, folder)
    plan = plan_run(run, start, labels)
    frozen, labelled = start.at(plan.start_size), labels.first(plan.label_count)

    training = TrainingRun(folder, folder.path / LEARNT_MODEL, store, options, options.compile)
    with _start_saved_on_collapse(store, frozen, labelled, options):
        tuned = tune_encoder(start, inputs, plan, training)
        with_last_block = learn_last_block(start, inputs, plan, training)
        joined = join_encoders(start, inputs, plan, training, run.settings.heads)
        learnt = _unless_collapsed(joined or with_last_block or tuned)

    selection = select_encoder(store, frozen, learnt, labelled)
    unlabelled = read_unlabelled(store, selection, inputs.unlabelled, plan)
    pool = store.read(selection.kept.bundle, unlabelled, may_be_empty=True).features
    fitted = fit_classifier(selection, pool, weights, seed, curve=plan.learning_curve)
    known = digests(selection.kept.bundle, selection.labelled.images).values()
    classifier = replace(fitted.classifier, label_digests=torch.tensor([*known]))
    bundle = replace(selection.kept.bundle, classifier=classifier)
    model = Estimated(bundle, fitted.estimate)
    folder.save_model(model.bundle)

    other = fit_plain(selection.other, selection, weights, seed) if selection.other else None
    tested = score_on_test(store.exact(), model, other, inputs.test, plan)
    return save_fit_result(run, start, plan, selection, fitted, tested)


def _unless_collapsed(learnt: Learnt | None) -> Bundle | None:
    if learnt and learnt.training.collapse:
        raise Collapsed(learnt.training.collapse)
    return learnt.bundle if learnt else None


@contextmanager
def _start_saved_on_collapse(
    store: FeatureStore, frozen: Bundle, labelled: Labelled, options: FitOptions
) -> Iterator[None]:
    try:
        yield
    except Collapsed as error:
        selection = select_encoder(store, frozen, None, labelled)
        plain = fit_plain(selection.start, selection, options.class_weights, options.seed)
        save_bundle(plain.bundle, options.out)
        raise Collapsed(f"{error} The model in {options.out} is the frozen start.") from error

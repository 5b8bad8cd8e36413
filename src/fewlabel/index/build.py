"""Building an index. Options change what a stage does or costs, and never which stages run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from fewlabel.data.images.band_statistics import measure_bands
from fewlabel.data.images.bands import Bands
from fewlabel.data.images.origins import Images, are_embeddings
from fewlabel.data.scan import first
from fewlabel.features.extract import Features
from fewlabel.features.pacing import read_until
from fewlabel.features.store import FeatureStore
from fewlabel.index.adapt import adapt
from fewlabel.index.backbones import Backbones, load_backbones
from fewlabel.index.cache import index_key, load_index, save_index
from fewlabel.index.extract import Layers, extract_layers, whitening_of_layers
from fewlabel.index.index import Index
from fewlabel.index.planner import FEWEST_IMAGES, LABELS_SHARE, Afterwards, Plan
from fewlabel.index.planning import make_plan, with_affordable_encoders
from fewlabel.index.whitening import with_adapted_output
from fewlabel.models.bundle import Bundle, for_embeddings
from fewlabel.models.joined import Ensemble, Joined
from fewlabel.options.shared import BandOptions, RuntimeOptions
from fewlabel.recipes.settings import RunSettings
from fewlabel.runtime.budget import Length
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import LEARNT_MODEL
from fewlabel.storage.record import RunFolder, RunRecord, read_record
from fewlabel.storage.training_run import TrainingRun

QUICK_SECONDS = 60.0  # for an index whose command then reads all the other images too
_MOST_ROWS = 20_000  # of features that need no whitening; more slow the label step, for no gain
_EARLY_COUNTS = (32, 96, 256, 640, 1600)  # of the indexes that come before the full one
_EARLY_SECONDS = 120.0  # the budget that chooses their image size
_NOTHING = Afterwards()


def build_index(
    images: Images,  # any first part is an even sample
    bands: Bands,
    settings: RunSettings,
    run: TrainingRun,
    afterwards: Afterwards = _NOTHING,
) -> Index:
    """The index of these images: from the cache, or else made within the budget and put there."""
    store, folder, budget = run.store, run.folder, settings.length.budget.seconds
    if are_embeddings(images):
        return _index_with(for_embeddings(images), first(images, _MOST_ROWS), settings, store)
    key = index_key(images, bands, settings, store)
    if cached := load_index(key, images, store, folder, least_budget=budget):
        say(f"Reusing the index of {len(cached.names):,} of these images, from the cache.")
        run.keep_learnt(cached.model)
        return cached
    backbones = load_backbones(settings, images, bands)
    if model := backbones.whitened:
        return _index_with(model, first(images, _earlier_count(model)), settings, store)

    backbones = with_affordable_encoders(backbones, images, settings, store, folder)
    plan = make_plan(backbones, images, settings, store, folder, afterwards)
    if backbones.pretrained:
        index = _frozen_then_adapted(backbones, images, plan, run)
    else:  # random weights are worth nothing frozen, so they learn first
        learnt = adapt(backbones, images, plan, run)
        ensemble = backbones.ensemble(learnt, learnt.image_size) if learnt else backbones.frozen
        index = _frozen_index(*_read(ensemble, images, plan, run, settings.seed), store)
    if key:
        save_index(key, index, folder, budget)
    return index


def quick_index(
    images: Images, bands: BandOptions, settings: RunSettings, store: FeatureStore, seconds: float
) -> Index:
    """The index that `fit` or `label` left in the cache, or else one that takes so many seconds."""
    measured = measure_bands(images, bands.bands, stack=bands.stack)
    with _scratch_run(store) as run:
        cached = _cached(images, measured, settings, run, least_budget=0)
        return cached or build_index(images, measured, _frozen(settings, seconds), run)


def growing_indexes(
    images: Images, bands: BandOptions, settings: RunSettings, store: FeatureStore
) -> Iterator[Index]:
    """Indexes of more and more images. The first takes seconds, and the last is that of `fit`."""
    measured = measure_bands(images, bands.bands, stack=bands.stack)
    budget = settings.length.budget.seconds
    with _scratch_run(store) as run:
        if cached := _cached(images, measured, settings, run, least_budget=budget):
            yield cached
            return
        early = _frozen(settings, _EARLY_SECONDS)
        backbones = load_backbones(early, images, measured)
        counts = sorted({min(count, len(images)) for count in _EARLY_COUNTS})
        if model := settings.length.steps == 0 and backbones.whitened:
            for count in counts:
                yield _index_with(model, first(images, count), settings, store)
        else:
            plan = make_plan(backbones, images, early, store, run.folder, _NOTHING)
            for count in counts:
                part = plan.with_counts(count, count, layout_images=0, pattern_images=0)
                layers = extract_layers(backbones.frozen, images, part, store, early.seed)
                yield _frozen_index(_whitened(layers), layers.images, store)
    with _scratch_run(store) as run:
        length = Length.of(budget, settings.length.steps, None)  # its clock starts now
        yield build_index(images, measured, replace(settings, length=length), run)


def _read(
    ensemble: Bundle, images: Images, plan: Plan, run: TrainingRun, seed: int
) -> tuple[Bundle, Features]:
    """The model of frozen encoders, and the layers of the images that there was time for."""
    layers = extract_layers(ensemble, images, plan, run.store, seed)
    run.folder.save_stage(reading=layers.plan)
    say(f"Whitening {len(layers.images.names):,} images, by {len(layers.views.names):,} views.")
    return _whitened(layers), layers.images


def _whitened(layers: Layers) -> Bundle:
    bundle = layers.ensemble
    assert isinstance(bundle.encoder, Ensemble)
    joined = Joined(bundle.encoder, whitening_of_layers(bundle, layers.images, layers.views))
    return bundle.with_encoder(joined, joined.spec)


def _frozen_index(model: Bundle, layers: Features, store: FeatureStore) -> Index:
    assert isinstance(model.encoder, Joined)
    rows = model.encoder.representation(layers.features)
    return Index.of(model, Features(layers.names, rows), store)


def _frozen_then_adapted(
    backbones: Backbones, images: Images, plan: Plan, run: TrainingRun
) -> Index:
    """The frozen encoders' neighbours teach a copy of the first, whose output then joins them."""
    model, layers = _read(backbones.frozen, images, plan, run, backbones.seed)
    frozen, store, reached = model.encoder, run.store, run.folder.record.reading
    assert isinstance(frozen, Joined) and reached
    if plan.tuning and plan.recipe.method_settings.starts_from_index:
        count = min(plan.tuning.image_count, reached.image_count)
        plan = replace(plan, tuning=plan.tuning.model_copy(update={"image_count": count}))
        run.folder.save_stage(tuning=plan.tuning)
    indexed = Features(layers.names, frozen.representation.for_neighbours(layers.features))
    if not (learnt := adapt(backbones, images, plan, run, indexed) or backbones.adapted_earlier):
        return _frozen_index(model, layers, store)
    adapted, own = backbones.beside_frozen(learnt), {name: images[name] for name in layers.names}
    outputs = store.read(model.with_encoder(adapted, adapted.spec), own).features
    joined = Joined(frozen.ensemble, with_adapted_output(frozen.representation, outputs), adapted)
    model = model.with_encoder(joined, joined.spec)
    return Index.of(model, store.read(model, own), store)


def _index_with(model: Bundle, images: Images, settings: RunSettings, store: FeatureStore) -> Index:
    """For a model whose features are ready to use: an earlier fit's, or the user's embeddings."""
    deadline = settings.length.budget.at(LABELS_SHARE)
    return Index.of(model, read_until(store, model, images, deadline, least=FEWEST_IMAGES), store)


def _earlier_count(model: Bundle) -> int:
    """As many images as the model's own run had time for, since their features are cached."""
    record = read_record(model.folder) if model.folder else None
    reading, result = (record.reading, record.result) if record else (None, None)
    if reading and reading.image_count < getattr(result, "images", 0):
        return reading.image_count
    return _MOST_ROWS


def _cached(
    images: Images, bands: Bands, settings: RunSettings, run: TrainingRun, *, least_budget: float
) -> Index | None:
    key = index_key(images, bands, settings, run.store)
    return load_index(key, images, run.store, run.folder, least_budget=least_budget)


def _frozen(settings: RunSettings, seconds: float) -> RunSettings:
    """For an index that is wanted soon: no adapting or larger encoder, and one view an image."""
    budget = replace(settings.length.budget, seconds=seconds)
    return replace(settings, length=Length(budget, steps=0), most_views=1, may_add_encoder=False)


@contextmanager
def _scratch_run(store: FeatureStore) -> Iterator[TrainingRun]:
    """A folder for the plan and the checkpoints of a command that keeps no run."""
    with TemporaryDirectory(prefix="fewlabel-", ignore_cleanup_errors=True) as scratch:
        path = Path(scratch)
        folder = RunFolder(path, RunRecord(data={}, options={}), None)
        yield TrainingRun(folder, path / LEARNT_MODEL, store, RuntimeOptions())

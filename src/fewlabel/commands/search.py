"""`search`: the images of a collection that are most like one other."""

from collections.abc import Iterator
from pathlib import Path

from fewlabel.classify.neighbours import nearest
from fewlabel.commands.summaries import skipped_summary
from fewlabel.data.images.origins import Images
from fewlabel.data.images.preview import Viewer
from fewlabel.data.labels.tables import write_table
from fewlabel.data.scan import in_sample_order, scan
from fewlabel.errors import InputError
from fewlabel.features.extract import Features
from fewlabel.features.pacing import read_until
from fewlabel.features.store import FeatureStore
from fewlabel.index.build import QUICK_SECONDS, quick_index
from fewlabel.losses.numerics import unit
from fewlabel.models.bundle import saved_tiling
from fewlabel.options.applying import SearchOptions
from fewlabel.recipes.settings import settings_for
from fewlabel.reporting.contact_sheet import contact_sheet
from fewlabel.results import SearchResult, skipped_list
from fewlabel.runtime.files import atomic
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say


def run(options: SearchOptions) -> SearchResult:
    store = FeatureStore(select_hardware(options.device, options.precision), quick=True)
    images = in_sample_order(
        scan(options.images, tiling=options.tiling(saved_tiling(options.model))), seed=0
    )
    assert options.query
    query = {f"query\n{name}": origin for name, origin in scan(options.query).items()}
    if len(query) > 1:
        raise InputError(f"{options.query} holds {len(query):,} images. Give one as QUERY_IMAGE.")
    settings = settings_for(options.model, options.images, stack=options.stack, seed=0)
    seconds = min(QUICK_SECONDS, (options.budget.seconds - options.budget.spent()) / 2)
    index = quick_index(images, options, settings, store, seconds)
    if not (wanted := index.read(query)).names:
        reason = store.skipped[next(iter(query))]
        raise InputError(f"{options.query} cannot be read: {reason}. Give another image.")
    deadline = options.budget.at(0.95)
    others = read_until(store, index.model, index.lacking(images), deadline, may_be_empty=True)
    pool = Features.joined([Features(index.names, index.features), others])
    if len(pool.names) < len(images) - len(store.skipped):
        say(
            f"The budget covers {len(pool.names):,} of the {len(images):,} images. Their features "
            "are cached, so the same command again looks at more."
        )
    similarities, rows = nearest(unit(pool.features), unit(wanted.features), k=options.n)
    paths = [pool.names[row] for row in rows[0].tolist()]
    skipped = skipped_list(store.skipped)
    result = SearchResult(paths, similarities[0].tolist(), len(pool.names), skipped)
    if options.out:
        _write(options.out, result, query, images, Viewer(index.model.bands))
    return result


@on_first
def _write(out: Path, result: SearchResult, query: Images, images: Images, viewer: Viewer) -> None:
    found = list(zip(result.paths, result.similarities, strict=True))
    if out.suffix.lower() in (".png", ".jpg", ".jpeg"):
        captioned = dict(query)
        for rank, (path, similarity) in enumerate(found, start=1):
            captioned[f"{rank}. similarity {similarity:.2f}\n{path}"] = images[path]
        with atomic(out) as scratch:
            contact_sheet(captioned, viewer).save(scratch)
    else:
        write_table(out, ("path", "similarity"), found)


def summary(result: SearchResult, options: SearchOptions) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    yield "similarity  path"
    for similarity, path in zip(result.similarities, result.paths, strict=True):
        yield f"{similarity:10.3f}  {path}"
    if options.out:
        yield f"Wrote {options.out}."

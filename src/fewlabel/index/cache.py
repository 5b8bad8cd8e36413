"""Finished indexes in the cache, so that other labels need no image to be read again."""

import hashlib
import math
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from fewlabel.classify.space import Space
from fewlabel.data.images.bands import Bands
from fewlabel.data.images.decode import decode_each, decode_whole
from fewlabel.data.images.fingerprints import SAMPLED, content_digest
from fewlabel.data.images.origins import Images, file_of, stamp
from fewlabel.data.scenes.grid import tiling_of
from fewlabel.errors import FewlabelError
from fewlabel.features import database
from fewlabel.features.store import FeatureStore
from fewlabel.index.index import Index
from fewlabel.models.architectures import load_encoder
from fewlabel.models.bundle import Bundle, identify
from fewlabel.models.joined import JoinedSpec
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.recipes.settings import RunSettings
from fewlabel.runtime.cache import cache_folder, filling, make_room, mark_used
from fewlabel.runtime.config import Settings
from fewlabel.runtime.files import write_tensors
from fewlabel.runtime.process_group import current_group, on_first
from fewlabel.runtime.run_files import MODEL_DESCRIPTION
from fewlabel.storage.plan import ReadingPlan, TuningPlan
from fewlabel.storage.record import RunFolder, RunRecord, Training

_LAYOUT = 3  # part of the key: raise it when anything that makes an index changes
_DESCRIPTIONS = (MODEL_DESCRIPTION, "config.json", "preprocessor_config.json")
_STAGES = ("recipe", "tuning", "reading", "training")  # of a run's record


class _Description(Settings):
    encoder: JoinedSpec
    preprocessing: Preprocessing
    uses_labels: bool
    names: list[str]
    skipped: dict[str, str]
    budget_seconds: float | None  # that it was made in, if it had a budget
    recipe: dict[str, Any]
    tuning: TuningPlan | None
    reading: ReadingPlan
    training: Training | None


@on_first
def index_key(
    images: Images, bands: Bands, settings: RunSettings, store: FeatureStore
) -> str | None:
    """All that an index depends on but its budget. None if a change could go unnoticed."""
    if all(map(file_of, images.values())):
        contents = "\0".join(map(stamp, images.values()))
    elif (contents := content_digest(images)).startswith(SAMPLED):
        return None
    names = [name for name in (settings.init, *settings.further_inits) if name]
    inits = [(identify(name), *_descriptions(name)) for name in names]
    hardware, length = store.hardware, settings.length
    parts = (
        *(_LAYOUT, database.LAYOUT, [*images], contents, bands, settings.stack),
        *(inits, settings.is_default_init, settings.seed, length.steps, length.epochs),
        *(settings.recipe.flat(), settings.chooses_augmentations, settings.must_tune),
        settings.most_views,
        *(hardware.device.type, hardware.dtype, hardware.int8, hardware.may_use_int8),
    )
    return hashlib.sha256(os.fsencode(repr(parts))).hexdigest()[:32]


def _descriptions(model: str) -> list[bytes]:
    """What a local model's folder says of it, such as how images are prepared."""
    files = (Path(model, name).expanduser() for name in _DESCRIPTIONS)
    return [file.read_bytes() for file in files if file.is_file()]


def load_index(
    key: str | None, images: Images, store: FeatureStore, folder: RunFolder, *, least_budget: float
) -> Index | None:
    """The cached index, if it had enough time and suits the run in `folder`, which records it."""
    found = _load(key, images, least_budget, folder.record) if key else None
    if not all(current_group().gather(found is not None)):
        return None
    assert found
    described, weights, spaces = found
    encoder = load_encoder(described.encoder, weights, source="the cache")
    model = Bundle(
        described.encoder,
        encoder,
        described.preprocessing,
        uses_labels=described.uses_labels,
        tiling=tiling_of(images),
    )
    store.skipped.update(described.skipped)
    folder.save_stage(**{name: getattr(described, name) for name in _STAGES})
    return Index(model, described.names, spaces, store)


def _load(
    key: str, images: Images, least_budget: float, run: RunRecord
) -> tuple[_Description, dict[str, Any], list[Space]] | None:
    with suppress(OSError, SafetensorError, ValueError):  # the cache only saves time
        with safe_open(_file(key), "pt") as file:
            described = _Description.model_validate_json(file.metadata()["index"])
        if (described.budget_seconds or math.inf) < least_budget:
            return None
        if run.reading and (run.reading, run.tuning) != (described.reading, described.tuning):
            return None
        if _is_any_readable(images, described):  # what kept it out has passed
            return None
        mark_used(_file(key))
        # Copies, since Windows cannot replace or remove a file that is still mapped.
        tensors = {name: each.clone() for name, each in load_file(_file(key)).items()}
        count = sum(name.startswith("space") and name.endswith(".rows") for name in tensors)
        parts = ("rows", "similarities", "neighbours")
        spaces = [Space(*(tensors.pop(f"space{n}.{part}") for part in parts)) for n in range(count)]
        return described, tensors, spaces
    return None


def _is_any_readable(images: Images, described: _Description) -> bool:
    skipped = {name: images[name] for name in described.skipped if name in images}
    decode = partial(decode_whole, side=8, bands=described.preprocessing.bands)
    return any(True for _ in decode_each(skipped, decode, {}, 1))


@on_first
def save_index(key: str, index: Index, folder: RunFolder, budget_seconds: float) -> None:
    model = index.model
    described = _Description(
        encoder=cast(JoinedSpec, model.spec),
        preprocessing=model.preprocessing,
        uses_labels=model.uses_labels,
        names=index.names,
        skipped=index.store.skipped,
        budget_seconds=budget_seconds if math.isfinite(budget_seconds) else None,
        **{name: getattr(folder.record, name) for name in _STAGES},
    )
    tensors = model.encoder.state_dict()
    for number, space in enumerate(index.spaces):
        tensors |= {f"space{number}.{part}": each for part, each in vars(space).items()}
    tensors = {name: each.cpu().contiguous() for name, each in tensors.items()}
    # A name that is not Unicode cannot be written as JSON, and a full disk must not end the run.
    with suppress(OSError, ValueError, FewlabelError):
        if make_room(sum(each.nbytes for each in tensors.values())):
            with filling(_file(key)):
                write_tensors(_file(key), tensors, {"index": described.model_dump_json()})


def _file(key: str) -> Path:
    return cache_folder() / f"{key}.index"

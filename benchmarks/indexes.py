"""The index of a finished run, for benchmarks that fit many draws of labels on it."""

from pathlib import Path

from fewlabel.data.scan import in_sample_order, scan
from fewlabel.features.store import FeatureStore
from fewlabel.index.build import quick_index
from fewlabel.index.index import Index
from fewlabel.options.shared import BandOptions
from fewlabel.recipes.settings import settings_for
from fewlabel.runtime.hardware import select_hardware

_SECONDS = 3600.0  # ample, since the run left its images' features in the cache


def index_of(run: Path, folder: Path) -> Index:
    images, store = in_sample_order(scan(folder), 0), FeatureStore(select_hardware(), quick=True)
    settings = settings_for(str(run), folder, stack=None, seed=0)
    return quick_index(images, BandOptions(), settings, store, _SECONDS)

"""The function that opens the labelling page."""

import os
from collections.abc import Sequence
from pathlib import Path

from fewlabel.api.arguments import as_list, as_path
from fewlabel.data.images.kinds import require_images
from fewlabel.data.labels.columns import Columns
from fewlabel.errors import InputError
from fewlabel.request import require_seed
from fewlabel.results import LabelResult


def label(
    model: str | Path,
    images: str | Path,
    labels: str | Path,
    *,
    random: bool = False,
    port: int = 0,
    browser: bool = True,
    bands: Sequence[int] | None = None,
    show_bands: Sequence[int] | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
) -> LabelResult:
    """Serve a page for labelling into the CSV file `labels`, until Finish or Ctrl-C."""
    source, file = as_path(images), as_path(labels)
    require_seed(seed)
    require_images(source)
    if file.is_dir() or file.suffix.lower() not in (".csv", ".tsv", ".txt"):
        raise InputError(
            f"`label` adds rows to a CSV file, and {file} is none. Save your labels as "
            "'CSV UTF-8', or name a new file such as labels.csv."
        )
    nearest = next(parent for parent in file.resolve().parents if parent.exists())
    if not all(os.access(each, os.W_OK) for each in (nearest, file) if each.exists()):
        raise InputError(f"Cannot write {file}. Give --labels a file in a folder of your own.")
    from fewlabel.labelling.server import listen, serve
    from fewlabel.labelling.session import open_session
    from fewlabel.models.bundle import load_bundle
    from fewlabel.runtime.hardware import select_hardware

    with (
        listen(port) as listener,
        open_session(
            str(model),
            lambda: (load_bundle(model), select_hardware(device, precision)),
            source,
            file,
            columns=Columns(path_column, label_column),
            bands=as_list(bands),
            show_bands=as_list(show_bands),
            at_random=random,
            seed=seed,
        ) as session,
    ):
        serve(session, listener, browser=browser)
    return session.result()

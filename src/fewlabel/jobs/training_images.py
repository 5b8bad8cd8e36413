"""Where a run's pixels come from: the cache if they fit in it, and otherwise the files."""

from dataclasses import dataclass

from fewlabel.data.cache.decoded import decode_once
from fewlabel.data.cache.stream import StreamedImages, readable
from fewlabel.data.images.scan import first
from fewlabel.data.images.source import ImageSource, class_numbers
from fewlabel.errors import InputError
from fewlabel.jobs.run import Run
from fewlabel.recipes.plan import Plan
from fewlabel.runtime.progress import say


@dataclass(frozen=True)
class Roster:
    """What fixes each image's row, so that a resume meets the same order whatever the cache."""

    streamed: bool
    left_out: dict[str, str]  # unreadable files that have no row


def training_images(run: Run, plan: Plan) -> tuple[ImageSource, Roster]:
    chosen, side = first(run.inputs.images, plan.image_count), plan.cached_side
    numbers = run.inputs.labelled.numbers() if run.inputs.labelled else {}
    uses_labels = run.recipe.method_settings.uses_labels
    if uses_labels and not numbers.keys() & chosen.keys():
        raise InputError(
            "nnclr.positive=oracle needs labels for the images that it trains on, but --labels "
            "holds other files. Give it the same class folders as IMAGES, or a CSV file."
        )
    bands = run.bands
    earlier, skipped = run.recall("roster", Roster), dict[str, str]()
    if not (earlier and earlier.streamed):
        cached = decode_once(chosen, side=side, skipped=skipped, numbers=numbers, bands=bands)
        if cached and (earlier is None or skipped.keys() == earlier.left_out.keys()):
            return cached, Roster(False, skipped)
    gigabytes = len(chosen) * bands.decoded_bytes(side) / 1e9
    say(
        f"Streaming the images, which would take {gigabytes:,.1f} GB decoded. "
        "A larger cache (`fewlabel cache`) makes a new run faster."
    )
    if earlier is None and uses_labels:
        readable(chosen, bands, skipped)
    roster = earlier or Roster(True, skipped)
    kept = {name: path for name, path in chosen.items() if name not in roster.left_out}
    return StreamedImages(kept, side, class_numbers(kept, numbers), bands), roster

"""Where a tuning's pixels come from: the cache if they fit in it, and otherwise the files."""

from collections.abc import Mapping

from fewlabel.data.cache.decoded import decode_once
from fewlabel.data.cache.stream import StreamedImages, readable
from fewlabel.data.images.bands import Bands
from fewlabel.data.images.origins import Images
from fewlabel.data.images.source import ImageSource, class_numbers
from fewlabel.data.scan import first
from fewlabel.errors import InputError
from fewlabel.runtime.process_group import current_group
from fewlabel.runtime.progress import say
from fewlabel.storage.plan import TuningPlan
from fewlabel.storage.record import ImageList


def require_two_images(readable: int) -> None:
    if readable < 2:
        raise InputError(
            "IMAGES has only one readable image, and learning compares images with each other. "
            "Add more, or use --steps 0."
        )


def training_images(
    images: Images,
    numbers: Mapping[str, int],
    plan: TuningPlan,
    bands: Bands,
    earlier: ImageList | None,
    *,
    uses_labels: bool,
) -> tuple[ImageSource, ImageList]:
    """The images, in the rows that an `earlier` command gave them, whatever the cache now holds."""
    chosen, side = first(images, plan.image_count), plan.cached_side
    if uses_labels and not numbers.keys() & chosen.keys():
        raise InputError(
            "nnclr.positive=oracle needs labels for the images that it trains on, but --labels "
            "holds other files. Give it the same class folders as IMAGES, or a CSV file."
        )

    def opened(listed: ImageList | None) -> tuple[ImageSource, ImageList]:
        skipped: dict[str, str] = {}
        if not (listed and listed.streamed):
            cached = decode_once(chosen, side=side, skipped=skipped, numbers=numbers, bands=bands)
            if cached and (listed is None or skipped.keys() == listed.left_out.keys()):
                return cached, ImageList(streamed=False, left_out=skipped)
        gigabytes = len(chosen) * bands.decoded_bytes(side) / 1e9
        say(
            f"Streaming the images, which would take {gigabytes:,.1f} GB decoded. "
            "A larger cache (`fewlabel cache`) makes a new run faster."
        )
        if listed is None and uses_labels:  # then no image can stand in for an unreadable one
            readable(chosen, bands, skipped)
        listed = listed or ImageList(streamed=True, left_out=skipped)
        kept = {name: path for name, path in chosen.items() if name not in listed.left_out}
        return StreamedImages(kept, side, class_numbers(kept, numbers), bands), listed

    # The first process decodes and fixes the rows. The others then find its cache, or their own.
    processes = current_group()
    own = None if processes.rank else opened(earlier)
    agreed = processes.from_first(own and own[1])
    return own or opened(agreed)

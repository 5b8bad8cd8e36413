"""The images that a method's head put together."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from fewlabel.reporting.gallery import Gallery
from fewlabel.reporting.pictures import Picture
from fewlabel.storage.evidence import HeadExamples

_FOLLOWED = 3  # queries


def example_strips(examples: HeadExamples, gallery: Gallery) -> Iterator[list[Picture]]:
    """Each group or, if earlier ones were kept, a few queries at each of those steps."""
    if not examples.earlier:
        yield from ([*gallery.pictures(row).values()] for row in examples.rows)
        return
    times = {f"step {step:,}": rows for step, rows in examples.earlier.items()}
    times["at the end"] = examples.rows
    for rows in islice(zip(*times.values(), strict=False), _FOLLOWED):
        for time, row in zip(times, rows, strict=True):
            pictures = gallery.pictures(row)
            if own := pictures.pop(row[0], None):
                yield [replace(own, label=time), *pictures.values()]

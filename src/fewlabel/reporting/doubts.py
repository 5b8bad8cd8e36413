"""Pictures of the labels that may be wrong."""

from dataclasses import replace

from fewlabel.data.labels.syntax import LabelSyntax
from fewlabel.reporting.gallery import Gallery
from fewlabel.reporting.pictures import Picture
from fewlabel.reporting.wording import percent
from fewlabel.storage.evidence import Evidence


def doubtful_labels(
    evidence: Evidence, gallery: Gallery | None, syntax: LabelSyntax
) -> list[Picture]:
    found = gallery.pictures(doubt.path for doubt in evidence.doubts) if gallery else {}
    return [
        replace(
            found.get(doubt.path, Picture("", doubt.path)),
            label=f"labelled {doubt.label}",
            detail=f"looks like {syntax.difference(doubt.label, doubt.likely)} "
            f"({percent(doubt.confidence)})",
        )
        for doubt in evidence.doubts
    ]

"""What labelling tools export as JSON or XML, as records with a path and labels."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.parsers import expat

from fewlabel.data.images.kinds import is_image
from fewlabel.errors import InputError, first_line

Record = tuple[int, dict[str, Any]]  # its line or item number, and its fields

MOST_EXPORT_BYTES = 100_000_000  # they are parsed whole, which takes many times their size
_MOST_JSON_VALUES = 10_000_000
_DEEPEST_XML = 100


def json_records(source: Path) -> list[Record]:
    """The items of a list of objects, of Label Studio's tasks, or of one {path: label}."""
    content = source.read_bytes()
    if sum(map(content.count, (b",", b"[", b"{"))) > _MOST_JSON_VALUES:
        raise InputError(f"{source} has over {_MOST_JSON_VALUES:,} values. Export it as CSV.")
    try:
        items = json.loads(content, parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{source} is not valid JSON ({first_line(error)}). Export it again or, if it has an "
            "object on each line, rename it to .jsonl."
        ) from error
    if isinstance(items, dict) and items and all(map(is_image, items)):
        items = [{"path": path, "label": label} for path, label in items.items()]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(
            f"{source} is JSON, but not a list with an object for each image. Give Label Studio's "
            'export, or write [{"path": "a.jpg", "label": "cat"}].'
        )
    if not any("data" in item and "annotations" in item for item in items):
        return list(enumerate(items, start=1))
    try:
        records = [(n, record) for n, task in enumerate(items, 1) for record in _answers(task)]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{source} is not laid out as Label Studio's JSON is. Export it again."
        ) from error
    if not records:
        raise InputError(
            f"{source} has no choices for whole images; boxes, masks and predictions are not read. "
            "Label the images with Label Studio's Choices, and export them again."
        )
    return records


def _answers(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A record for each annotation of a Label Studio task, as its JSON-MIN export has them."""
    files = (value for value in task["data"].values() if is_image(str(value).partition("?")[0]))
    known = {"image": task["data"].get("image") or next(files, ""), "annotation_id": ""}
    known["group"] = task["data"].get("group")
    for annotation in task.get("annotations") or ():
        answers: dict[str, list[Any]] = {}
        for result in annotation["result"]:
            value = result.get("value", {})
            # A region's own choices come with its place.
            if value.keys() & {"choices", "taxonomy"} and not value.keys() & {"x", "points", "rle"}:
                answers.setdefault(result.get("from_name", "choice"), []).append(value)
        if answers and not annotation.get("was_cancelled"):
            yield known | answers


def cvat_records(source: Path) -> list[Record]:
    """Each image of a "CVAT for images" file, with its tags."""
    parser, records, open_tags = expat.ParserCreate(), list[Record](), list[str]()

    def start(tag: str, attributes: dict[str, str]) -> None:
        open_tags.append(tag)
        if len(open_tags) > _DEEPEST_XML:
            raise ValueError("it is nested too deeply")
        if open_tags == ["annotations", "image"]:
            fields = {"path": attributes.get("name", ""), "label": []}
            records.append((parser.CurrentLineNumber, fields))
        elif open_tags == ["annotations", "image", "tag"]:
            records[-1][1]["label"].append(attributes.get("label", ""))

    def end(tag: str) -> None:
        if open_tags == ["annotations", "image"] and not records[-1][1]["label"]:
            records.pop()
        open_tags.pop()

    def refuse_doctype(*_: object) -> None:
        # Only there can entities be declared, which may swell without end or name other files.
        raise ValueError("it has a DOCTYPE, which is not safe to read")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse(source.read_bytes(), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise InputError(
            f"{source} cannot be read as XML ({first_line(error)}). Export it from CVAT again."
        ) from error
    if not records:
        raise InputError(
            f"{source} has no image with a tag; boxes, masks and tracks are not read. "
            "Tag whole images in CVAT, and export them as 'CVAT for images'."
        )
    return records

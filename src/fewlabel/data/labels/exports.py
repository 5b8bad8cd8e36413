"""What labelling tools export as JSON or XML, as records with a path and labels."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.parsers import expat

from fewlabel.data.columns import FOLDER_NAMES, Columns, plain
from fewlabel.data.images.kinds import is_image
from fewlabel.data.labels.header import is_bookkeeping, only_label, usual_labels
from fewlabel.data.labels.kin import group_columns
from fewlabel.errors import InputError, first_line, some_of

Record = tuple[int, dict[str, Any]]  # its line or item number, and its fields

MOST_EXPORT_BYTES = 100_000_000  # they are parsed whole, which takes many times their size
_MOST_JSON_VALUES = 10_000_000
_DEEPEST_XML = 100
_CHOICES, _OTHER_ANSWERS = {"choices", "taxonomy"}, {"rating", "number", "text"}
_PLACES = {"x", "points", "rle"}  # an answer about a region has one of these
_BY_A_MODEL = {"confidence": "1.0"}  # what marks a model's answer in a table


def json_records(source: Path, columns: Columns) -> list[Record]:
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
        return [(n, with_nested(item, columns.label)) for n, item in enumerate(items, start=1)]
    try:
        return _task_records(items, source, columns)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{source} is not laid out as Label Studio's JSON is. Export it again."
        ) from error


def with_nested(fields: dict[str, Any], asked: str | None) -> dict[str, Any]:
    """The fields, with the one asked for as NAME or OUTER.NAME, if it lies inside another."""
    if asked and plain(asked) not in map(plain, fields):
        for outer, inner in fields.items():
            for name, value in inner.items() if isinstance(inner, dict) else ():
                if plain(asked) in (plain(name), plain(f"{outer}.{name}")):
                    return fields | {asked: value}
    return fields


def require_agreement(one: set[str], other: set[str], place: str) -> None:
    """Each annotation lists all of an image's classes, so two of them cannot be added up."""
    if one != other:
        raise InputError(
            f"{place}: the image's annotations disagree about {some_of(sorted(one ^ other))}. "
            "Keep one of them."
        )


def _task_records(tasks: list[dict[str, Any]], source: Path, columns: Columns) -> list[Record]:
    """A record for each annotation. A task's imported field is the label only if it is named."""
    annotations = [
        (number, task["data"], annotation, _answers(annotation))
        for number, task in enumerate(tasks, start=1)
        for annotation in task.get("annotations") or ()
        if not annotation.get("was_cancelled")
    ]
    questions = {name: own[0] for *_, answers in annotations for name, own in answers.items()}
    if columns.label:
        names = [name for name in questions if plain(name) == plain(columns.label)]
    else:
        names = [name for name, answer in questions.items() if answer.keys() & _CHOICES]
    records = []
    if names:
        found = usual_labels([*map(plain, names)]) or range(len(names))
        question = names[only_label(found, names, source)]
        first_answers: dict[int, set[str]] = {}
        for number, data, annotation, answers in annotations:
            # An annotation can be made from a prediction without anybody looking at it.
            is_unseen = annotation.get("parent_prediction") and not annotation.get("lead_time")
            path, answer = _image_in(data, columns), answers.get(question, [])
            if not (is_unseen or columns.syntax.is_exclusive):
                place = f"{source}, item {number}"
                own = {*columns.syntax.names_in(json.dumps(answer), place)}
                require_agreement(first_answers.setdefault(number, own), own, place)
            records.append((number, _record(path, answer, data, columns, by_model=is_unseen)))
    elif columns.label:
        for number, task in enumerate(tasks, start=1):
            fields = task["data"] | {"data": task["data"], "meta": task.get("meta")}
            if plain(columns.label) in map(plain, fields := with_nested(fields, columns.label)):
                records.append(
                    (number, fields | {columns.path or "path": _image_in(fields, columns)})
                )
    if not records:
        others = some_of([*questions, *tasks[0]["data"]], limit=9)
        raise InputError(
            f"{source} has no {repr(columns.label) if columns.label else 'choices'} for whole "
            "images; boxes, masks and predictions are not read. Label the images with Label "
            f"Studio's Choices, or give --label-column one of {others}."
        )
    return records


def _answers(annotation: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """What was said of the whole image, by question."""
    answers: dict[str, list[dict[str, Any]]] = {}
    for result in annotation["result"]:
        value = result.get("value", {})
        if value.keys() & (_CHOICES | _OTHER_ANSWERS) and not value.keys() & _PLACES:
            answers.setdefault(result.get("from_name", "choice"), []).append(value)
    return answers


def _image_in(data: dict[str, Any], columns: Columns) -> Any:
    named = (own for name, own in data.items() if plain(name) == plain(columns.path or "image"))
    files = (value for value in data.values() if is_image(str(value).partition("?")[0]))
    return next(named, None) or next(files, "")


def _record(
    path: Any, label: Any, fields: Mapping[str, Any], columns: Columns, *, by_model: object
) -> dict[str, Any]:
    """A path and its label, with those other fields that may say which images are related."""
    record = {columns.path or "path": path, columns.label or "label": label}
    taken = {*map(plain, record), "label", *FOLDER_NAMES}
    for name, value in fields.items():
        if group_columns([plain(name)]) or not is_bookkeeping(plain(name)):
            record |= {} if plain(name) in taken else {name: value}
    return record | _BY_A_MODEL if by_model else record


def cvat_records(source: Path, columns: Columns) -> list[Record]:
    """A record for each tag of a "CVAT for images" file. Its label may be one of its attributes."""
    parser, opened = expat.ParserCreate(), list[tuple[str, dict[str, str]]]()
    records, fields = list[Record](), dict[str, str]()

    def is_inside(*inner: str) -> bool:
        return [tag for tag, _ in opened] == ["annotations", "image", "tag", *inner]

    def start(tag: str, attributes: dict[str, str]) -> None:
        opened.append((tag, attributes))
        if len(opened) > _DEEPEST_XML:
            raise ValueError("it is nested too deeply")

    def text(part: str) -> None:
        if is_inside("attribute"):
            name = plain(opened[-1][1].get("name", ""))
            fields[name] = fields.get(name, "") + part

    def end(_: str) -> None:
        if is_inside():
            path, tag = opened[1][1].get("name", ""), opened[2][1]
            label = (fields | {"label": tag.get("label", "")}).get(plain(columns.label or "label"))
            record = _record(path, label, fields, columns, by_model=tag.get("source") == "auto")
            records.extend([(parser.CurrentLineNumber, record)] if label else [])
            fields.clear()
        opened.pop()

    def refuse_doctype(*_: object) -> None:
        # Only there can entities be declared, which may swell without end or name other files.
        raise ValueError("it has a DOCTYPE, which is not safe to read")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = text, refuse_doctype
    try:
        parser.Parse(source.read_bytes(), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise InputError(
            f"{source} cannot be read as XML ({first_line(error)}). Export it from CVAT again."
        ) from error
    if not records:
        wanted = f"a tag that has the attribute {columns.label!r}" if columns.label else "a tag"
        raise InputError(
            f"{source} has no image with {wanted}; boxes, masks and tracks are not read. "
            "Tag whole images in CVAT, and export them as 'CVAT for images'."
        )
    return records

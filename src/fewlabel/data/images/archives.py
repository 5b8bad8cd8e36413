"""Images inside WebDataset tar shards and Hugging Face Parquet files.

A plain tar file is read in place. A compressed one and a Parquet file allow no quick jump to one
image, so their image files are copied once, end to end, into the cache.
"""

import hashlib
import json
import os
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from fewlabel.data.images.kinds import (
    MOST_FILE_BYTES,
    is_dicom_start,
    is_hidden,
    is_image,
    may_be_dicom,
    mention_unsupported,
)
from fewlabel.data.images.origins import Member, stamp
from fewlabel.errors import InputError, first_line, require_extra, some_of
from fewlabel.runtime.cache import cache_folder, filling, make_room, mark_used
from fewlabel.runtime.files import atomic

_LONGEST_LABEL = 1000
_MOST_EXPANSION = 1000  # beyond what even raw pixels reach, unless they are all the same
_LABEL_COLUMNS = ("label", "labels", "class", "category", "fine_label")


@dataclass(frozen=True)
class Packed(Member):
    archive: Path
    offset: int  # in the archive, or in its copy
    size: int
    label: str | None = None  # in a tar file
    row: int | None = None  # in a Parquet file, whose labels are read when they are wanted

    def read(self) -> bytes:
        with _random_access(self.archive).open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def members(archive: Path) -> dict[str, Packed]:
    if not archive.is_file():
        raise InputError(f"{archive} is a pipe, socket or device, not an archive. Move it away.")
    try:
        if _in_place(archive):
            with tarfile.open(archive, "r:") as tar:
                return _tar_members(tar, archive, None)
        index = json.loads(_random_access(archive).with_suffix(".json").read_bytes())
        return {name: Packed(archive, **place) for name, place in index.items()}
    except (tarfile.TarError, EOFError, RecursionError) as error:  # tarfile recurses on headers
        raise _damaged(archive, error) from error


def _in_place(archive: Path) -> bool:
    with archive.open("rb") as file:
        return file.read(262)[257:] == b"ustar"


def _random_access(archive: Path) -> Path:
    if _in_place(archive):
        return archive
    key = hashlib.sha256(os.fsencode(stamp(archive))).hexdigest()[:32]
    copy = cache_folder() / f"{key}.rgb"
    index = copy.with_suffix(".json")
    if not (copy.exists() and index.exists()):
        with filling(copy):
            if not (copy.exists() and index.exists()):
                _unpack(archive, copy, index)
    mark_used(copy)
    return copy


def _unpack(archive: Path, copy: Path, index: Path) -> None:
    if not make_room(archive.stat().st_size):
        raise InputError(
            f"{archive} is read from a copy in the cache, which has no room for it. Raise "
            "FEWLABEL_CACHE_LIMIT, or save the images as files or as plain .tar shards."
        )
    with atomic(copy) as scratch, scratch.open("wb") as file:
        with archive.open("rb") as start:
            is_parquet = start.read(4) == b"PAR1"
        if is_parquet:
            found = _parquet_members(archive, file)
        else:
            with tarfile.open(archive, "r|*") as tar:
                found = _tar_members(tar, archive, file)
    places = {
        name: {key: value for key, value in asdict(member).items() if key != "archive"}
        for name, member in found.items()
    }
    with atomic(index) as scratch:
        scratch.write_text(json.dumps(places))


def _tar_members(tar: tarfile.TarFile, archive: Path, copy: IO[bytes] | None) -> dict[str, Packed]:
    """An image's label is in the `.cls` file that shares the most of its name, up to a dot."""

    def label_of(name: str) -> str | None:
        end, start = len(name), name.rfind("/") + 1
        while (end := name.rfind(".", start, end)) >= 0:
            # Most stems are ruled out by length, so a name of many dots takes linear time.
            if end in stem_lengths and (label := labels.get(name[:end])):
                return label
        return None

    places, labels, others = {}, dict[str, str](), []
    for entry in tar:
        _require_bounded(archive, entry.offset_data + entry.size, entry.size)
        path = PurePosixPath(entry.name.lstrip("/"))
        if not entry.isfile() or any(map(is_hidden, path.parts)):
            continue
        name, file = path.as_posix(), tar.extractfile(entry)
        assert file
        if is_image(name) or (may_be_dicom(name) and _holds_dicom(path, file)):
            places[name] = (copy.tell() if copy else entry.offset_data, entry.size)
            if copy:
                copy.write(file.read())
        elif name.lower().endswith(".cls"):
            labels[name[:-4]] = file.read(_LONGEST_LABEL).decode(errors="replace").strip()
        else:
            others.append(name)
    mention_unsupported(others)
    stem_lengths = set(map(len, labels))
    return {n: Packed(archive, *place, label_of(n)) for n, place in places.items()}


def _holds_dicom(path: PurePosixPath, file: Any) -> bool:
    """It only peeks, since a compressed archive cannot go back."""
    return path.name.upper() != "DICOMDIR" and is_dicom_start(file.peek(132))


def _parquet_members(archive: Path, copy: IO[bytes]) -> dict[str, Packed]:
    require_extra("pyarrow", extra="parquet", purpose="Reading Parquet files")
    import pyarrow

    found: dict[str, Packed] = {}
    try:
        for row, (name, image) in enumerate(_parquet_rows(archive)):
            _require_bounded(archive, copy.tell() + len(image), len(image))
            name = name if name and name not in found else f"{row:06}{name and '-' + name}"
            found[name] = Packed(archive, copy.tell(), len(image), row=row)
            copy.write(image)
    except pyarrow.ArrowException as error:
        raise _damaged(archive, error) from error
    return found


def _parquet_rows(archive: Path) -> Iterator[tuple[str, bytes]]:
    from pyarrow import parquet, types

    file = parquet.ParquetFile(archive)
    schema = file.schema_arrow

    def holds_files(kind: Any) -> bool:
        if types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return types.is_binary(kind) or types.is_large_binary(kind)

    candidates = [column.name for column in schema if holds_files(column.type)]
    usual = [name for name in candidates if name.lower() in ("image", "img")]
    if len(usual or candidates) != 1:
        raise InputError(
            f"{archive} needs one column of image files, and has {some_of(schema.names, limit=9)}. "
            "Name that column 'image'."
        )
    for batch in file.iter_batches(64, columns=usual or candidates):
        for cell in batch[0].to_pylist():
            cell = cell if isinstance(cell, dict) else {"bytes": cell}
            yield (
                (cell.get("path") or "").replace("\\", "/").rpartition("/")[2],
                cell["bytes"] or b"",
            )


def labels_of(members: Mapping[str, Packed], column: str | None) -> dict[str, str]:
    """The labels that these images' archives hold."""
    tables = {m.archive for m in members.values() if m.row is not None}
    rows = {archive: _parquet_labels(archive, column) for archive in tables}
    labels = {
        n: m.label if m.row is None else rows[m.archive].get(m.row) for n, m in members.items()
    }
    return {name: label for name, label in labels.items() if label and label.strip()}


def _parquet_labels(archive: Path, column: str | None) -> dict[int, str]:
    from pyarrow import parquet, types

    file = parquet.ParquetFile(archive)
    schema = file.schema_arrow
    names = {name.casefold(): name for name in schema.names}
    wanted = (column.casefold(),) if column else _LABEL_COLUMNS
    name = next((names[each] for each in wanted if each in names), None)
    if name is None or types.is_nested(schema.field(name).type):
        raise InputError(
            f"{archive} has no column {column or 'label'!r} with one class for each image; it has "
            f"{some_of(schema.names, limit=9)}. Name one with --label-column."
        )
    # Hugging Face stores classes as numbers, with their names here; -1 is an unlabelled image.
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    classes = dict(enumerate(info.get("features", {}).get(name, {}).get("names", ())))
    values = enumerate(file.read([name])[0].to_pylist())
    return {row: str(classes.get(v, v)) for row, v in values if v not in (None, -1) and v == v}


def _require_bounded(archive: Path, total: int, one: int) -> None:
    if one > MOST_FILE_BYTES or total > max(1 << 28, _MOST_EXPANSION * archive.stat().st_size):
        raise InputError(
            f"{archive} holds a file of over {MOST_FILE_BYTES >> 30} GiB, or unpacks to over "
            f"{_MOST_EXPANSION:,} times its size. Unpack the images that you need, and give their "
            "folder."
        )


def _damaged(archive: Path, error: Exception) -> InputError:
    return InputError(
        f"{archive} is damaged or incomplete ({first_line(error)}). Copy it again, or move it away."
    )

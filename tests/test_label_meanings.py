"""Whose answer a label is, whether it is a class, which image it is for, and what is related."""

import json
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image
from pydicom import Dataset, uid

import fewlabel
from fewlabel.data.columns import SORTED_MANIFEST, Columns
from fewlabel.data.images.origins import InMemory
from fewlabel.data.label_syntax import SEVERAL_CLASSES
from fewlabel.data.labels.labelled import read_labels, read_test
from fewlabel.data.scan import scan
from fewlabel.data.scenes.tiling import Tiling
from fewlabel.errors import InputError

NAMES = [f"{number}.jpg" for number in range(64)]
A, B, C, D = NAMES[:4]


@pytest.fixture
def read(tmp_path):
    """Reads text as CSV, a frame as it is, and anything else as JSON."""

    def labelled(content, suffix="csv", names=NAMES, reader=read_labels, **columns):
        images = {name: tmp_path / "images" / name for name in names}
        source = tmp_path / f"labels.{suffix if isinstance(content, str) else 'json'}"
        if isinstance(content, pd.DataFrame):
            source = InMemory(content)
        elif isinstance(content, openpyxl.Workbook):
            content.save(source := tmp_path / "labels.xlsx")
        else:
            source.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return reader(source, images, tmp_path / "images", Columns(**columns))

    return labelled


def table(header, *rows):
    return "\n".join([f"path,{header}", *map(",".join, zip(NAMES, rows, strict=False))])


def task(image, data=None, annotation=None, **answers):
    result = [{"from_name": name, "value": value} for name, value in answers.items()]
    annotations = [{"result": result, **(annotation or {})}]
    return {"data": {"image": image, **(data or {})}, "annotations": annotations}


def ticked(*choices):
    return {"choices": choices}


def cvat(*tags):
    images = (f'<image name="{n}">{tag}</image>' for n, tag in zip(NAMES, tags, strict=False))
    return f"<annotations>{''.join(images)}</annotations>"


PREDICTIONS = fewlabel.Predictions([A, B], ["a", "b"], [1.0, 0.75], [], [False, True]).to_pandas()


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        (PREDICTIONS, ""),
        (PREDICTIONS.to_csv(), "csv"),
        (PREDICTIONS.to_dict("records"), "json"),
        (PREDICTIONS.drop(columns="unfamiliar"), ""),
        (PREDICTIONS.drop(columns="confidence"), ""),
        (PREDICTIONS.rename(columns={"label": "class"}), ""),
        (table("label,confidence,unfamiliar", "a,1,0", "b,1,0"), "csv"),
        (table("label,p:a,p:b", "a,1,0", "b,0,1"), "csv"),
        ([task(A, annotation={"parent_prediction": 3}, kind=ticked("a"))], "json"),
        (cvat('<tag label="a" source="auto"/>'), "xml"),
    ],
)
def test_a_models_answers_are_no_labels(content, suffix, read):
    with pytest.raises(InputError, match="only a model's predictions"):
        read(content, suffix)


@pytest.mark.parametrize("reader", [read_labels, read_test])
def test_among_predictions_only_a_persons_rows_count_and_are_no_sample(reader, read):
    found = read(table("label,confidence,unfamiliar", "a,0.9,0", "b,,1", ",0.4,0"), reader=reader)
    assert (found.labels, found.chosen) == ({B: "b"}, {B: "suggested"})


def test_a_persons_own_confidence_or_column_is_not_a_models(read):
    assert len(read(table("label,confidence", "a,high", "b,3", "b,1"))) == 3
    assert read(PREDICTIONS.assign(truth=["x", "y"]), label="truth").labels == {A: "x", B: "y"}
    seen = {"parent_prediction": 3, "lead_time": 2.5}
    assert read([task(A, {"confidence": 0.5}, seen, kind=ticked("a"))]).labels == {A: "a"}


@pytest.mark.parametrize("sorted_into", [".", "sorted"])
def test_sorted_folders_are_no_labels(sorted_into, tmp_path):
    for name in ("a/1.png", "b/1.png", SORTED_MANIFEST):
        (file := tmp_path / sorted_into / name).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    for reader in (read_labels, read_test):
        with pytest.raises(InputError, match="a model's predictions"):
            reader(tmp_path, scan(tmp_path), tmp_path)


def test_no_command_takes_the_file_that_predict_wrote(tmp_path, five_folds):
    vectors, file = np.random.default_rng(0).normal(size=(12, 4)), tmp_path / "predictions.csv"
    run = fewlabel.fit(vectors, [0, 1] * 3 + [-1] * 6, tmp_path / "run", report=False).model
    fewlabel.predict(run, vectors, file)
    for attempt in (
        lambda: fewlabel.fit(vectors, file),
        lambda: fewlabel.fit(vectors, [0, 1] * 3 + [-1] * 6, test=file),
        lambda: fewlabel.audit(run, vectors, labels=file),
    ):
        with pytest.raises(InputError, match="only a model's predictions"):
            attempt()


def test_label_studios_imported_field_is_not_the_answer(read):
    text = table("annotation_id,choice,label,confidence", "1,rust,scab,0.9", ",,scab,0.9")
    assert read(text).labels == {A: "rust"}
    assert read(json.loads(read_frame(text).to_json(orient="records"))).labels == {A: "rust"}
    with pytest.raises(InputError, match="'disease', 'label' could each"):
        read(text.replace("choice", "disease"))
    with pytest.raises(InputError, match="nobody annotated this task"):
        read(table("annotation_id,label", "1,scab", ",scab"))


def read_frame(text):
    return pd.DataFrame([line.split(",") for line in text.split()[1:]]).set_axis(
        text.split()[0].split(","), axis=1
    )


@pytest.mark.parametrize("name", ["state", "name", "group", "agreement", "image"])
def test_a_question_of_any_name_is_read(name, read):
    assert read([task(A) | answer(name, "ok")]).labels == {A: "ok"}
    tasks = [task(A) | answer(name, "ok"), task(B, flaw=ticked("dent"))]
    with pytest.raises(InputError, match=f"'{name}', 'flaw' could each"):
        read(tasks)
    assert read(tasks, label=name).labels == {A: "ok"}


def answer(name, choice):
    return {"annotations": [{"result": [{"from_name": name, "value": ticked(choice)}]}]}


def test_a_column_named_state_is_a_question(read):
    with pytest.raises(InputError, match="'state', 'flaw' could each"):
        read(table("annotation_id,state,flaw", "1,ok,", "2,bad,dent"))


def test_nothing_ticked_is_none_of_the_classes(read):
    tasks = [task(A, kind=ticked("x", "y")), task(B), task(C) | {"annotations": []}]
    tasks += [task(D, annotation={"was_cancelled": True})]
    for content in (tasks, table("annotation_id,kind", "1,x;y", "2,", ",")):
        assert read(content, syntax=SEVERAL_CLASSES).labels == {A: "x;y", B: "none"}
    assert read([task(A, kind=ticked("x")), task(B)]).labels == {A: "x"}


def test_two_peoples_answers_are_not_added_up(read):
    both = [each for own in "xy" for each in task(A, kind=ticked(own))["annotations"]]
    text = f"image,annotation_id,kind\n{A},1,x\n{A},2,y"
    for content in ([task(A) | {"annotations": both}], text):
        with pytest.raises(InputError, match="disagree about 'x', 'y'"):
            read(content, syntax=SEVERAL_CLASSES)


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        ([task(A, kind=ticked("x"), grade={"rating": 3})], "json"),
        ([task(A, grade={"number": 3})], "json"),
        ([task(A, grade={"text": ["3"]})], "json"),
        ([task(A, {"grade": 3}, kind=ticked("x"))], "json"),
        ([task(A) | {"meta": {"grade": 3}}], "json"),
        ([{"image": A, "annotation_id": 1, "grade": [{"rating": 3}]}], "json"),
        (json.dumps({"file": A, "notes": {"grade": 3}}), "jsonl"),
        (cvat('<tag label="leaf"><attribute name="Grade">3</attribute></tag>'), "xml"),
    ],
)
def test_any_part_of_an_export_can_be_named(content, suffix, read):
    assert read(content, suffix, label="grade").labels == {A: "3"}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("0 1 -1", "0 1"),
        ("0.0 1.0 -1.0", "0 1"),
        ("cat dog -1 Unlabeled NULL N/A Region* Ignore* __undefined__ _unsure", "cat dog"),
        ("-1 1", "-1 1"),
        ("-2 -1 0", "-2 -1 0"),
        ("0 1 NA", "0 1"),
        ("EU AS NA", "EU AS NA"),
        ('cat dog "NA" None A*', "cat dog NA None A*"),
        ("cat cat\0 \x1b[31mcat\x1b[0m \ufeffcat c\u200bat cat_x000D_", "cat " * 6),
    ],
)
def test_which_labels_are_classes(written, meant, read):
    assert read(table("label", *written.split())).labels == dict(
        zip(NAMES, meant.split(), strict=False)
    )


def test_rs_blank_is_no_class(read):
    written = f'"","path","label"\n"1","{A}","cat"\n"2","{B}",NA\n"3","{C}","NA"\n'
    assert read(written).labels == {A: "cat", C: "NA"}
    assert read(table("x,y", "1,0", "NA,NA", "-1,-1", "0,1")).labels == {A: "x", D: "y"}


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (table("label", "cat", "dog", "NA"), {}, "line 4: NA may be a class"),
        (table("label", "rust;scab"), {}, "line 2.*--multi-label"),
        (table("label", "a", "b", "a b"), {}, "line 4.*--multi-label"),
        (table("label", "a", "b", '"a, b"'), {}, "line 4.*--multi-label"),
        (table("label", "ab", "a\u200db"), {}, "only in case or spaces"),
        (table("label", '"a, b"'), {"syntax": SEVERAL_CLASSES}, "put a ; between"),
        (table("x,y,z", "1,0,0", "0,,1", "0,1,0"), {"syntax": SEVERAL_CLASSES}, "line 3 has a 0"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(content, columns, message, read):
    with pytest.raises(InputError, match=message):
        read(content, **columns)


def test_a_merged_cell_is_in_each_of_its_rows(read):
    book = openpyxl.Workbook()
    for row in [["Survey"], ["path", "label", "group"], [], [A, "x", "p"], [B], [C, "y"], [D]]:
        book.active.append(row)
    for cells in ("A1:C1", "A2:A3", "B2:B3", "C2:C3", "B4:B5", "C4:C6"):
        book.active.merge_cells(cells)
    found = read(book)
    assert (found.labels, found.groups) == ({A: "x", B: "x", C: "y"}, dict.fromkeys((A, B, C), "p"))


@pytest.mark.parametrize("column", ["RelativePath", "Directory"])
def test_a_column_of_folders_is_part_of_the_path(column, read):
    text = f"File,{column},DeleteFlag,Species\n{A},x\\n,false,fox\n{A},x\\s,false,deer\n"
    expected = {f"x/n/{A}": "fox", f"x/s/{A}": "deer"}
    for content in (text, read_frame(text)):
        assert read(content, names=expected, label="Species").labels == expected
        for names in ([f"x/n/{A}"], [A]):  # another camera's rows label none of these
            with pytest.raises(InputError, match="is not an image"):
                read(content, names=names, label="Species")


def group_count(labelled):
    return len(set(labelled.related(labelled.images) or labelled.images))


@pytest.mark.parametrize(
    ("column", "value", "groups"),
    [
        ("lesion_id", lambda n: f"L{n // 4}", 16),
        ("Patient ID", lambda n: n % 5, 5),
        ("patient_id", lambda n: "unknown" if n < 32 else "p", 33),
        ("mouse", lambda n: n // 4, 16),  # no name is known, but it settles the label
        ("age", lambda n: n % 13, 64),
        ("class_id", lambda n: n // 4 % 2, 64),
        ("grade", lambda n: n // 4 % 4, 64),
        ("diagnosis", lambda n: "abcdefgh"[n // 4 % 8], 64),
    ],
)
def test_columns_that_relate_images(column, value, groups, read):
    rows = [{"path": NAMES[n], "label": "ab"[n // 4 % 2], column: value(n)} for n in range(64)]
    tasks = [task(row["path"], {column: row[column]}, kind=ticked(row["label"])) for row in rows]
    frame = pd.DataFrame(rows)
    for content in (frame, frame.to_csv(), frame.sort_values("label").to_csv(), tasks):
        assert group_count(read(content)) == groups


def test_the_users_group_comes_first_and_then_the_widest_subject(read):
    rows = ("a,1,p,", "a,2,p,like x", "a,1,q,", "a,3,p,mine", "a,4,,", "a,4,NA,")
    found = read(table("label,lesion_id,patient_id,group", *rows))
    assert [*found.groups.values()] == [
        *("patient=p", "patient=p", "patient=q", "mine", "lesion=4", "lesion=4")
    ]


@pytest.mark.parametrize(
    ("patient", "field", "values", "groups"),
    [
        *(
            (nobody, "StudyInstanceUID", "1.1 1.1 1.2", 2)
            for nobody in ("000000", "ANON_ID", "N/A")
        ),
        ("123456", "PatientName", "Ash^Al Ash^Al Birch^Bo", 2),
        ("123456", "PatientBirthDate", "19500102 19500102 19600102", 2),
        ("ANON01", "StudyInstanceUID", "1.1 1.1 1.2", 1),
    ],
)
def test_a_placeholder_does_not_make_strangers_one_patient(
    patient, field, values, groups, tmp_path
):
    for name, value in zip("abc", values.split(), strict=True):
        header = Dataset()
        header.SOPClassUID = uid.SecondaryCaptureImageStorage
        header.set_pixel_data(np.zeros((2, 2), np.uint8), "MONOCHROME2", 8)
        header.update({"PatientID": patient, field: value})
        header.save_as(tmp_path / f"{name}.dcm", enforce_file_format=True)
    labels = InMemory({f"{name}.dcm": "x" for name in "abc"})
    assert group_count(read_labels(labels, scan(tmp_path), tmp_path)) == groups


@pytest.fixture
def drawn(tmp_path):
    """Reads boxes, each as its properties and its left and right edges, on four windows."""
    Image.effect_noise((32, 8), 60).save(scene := tmp_path / "a.png")

    def labels(*boxes, origin=(0, 0), **columns):
        features = [
            {
                "type": "Feature",
                "properties": own,
                "geometry": {"type": "Polygon", "coordinates": [[[x, 0], [z, 0], [z, 8], [x, 8]]]},
            }
            for own, x, z in boxes
        ]
        (file := tmp_path / "a.geojson").write_text(json.dumps(features))
        images = scan(scene, tiling=Tiling(8, 8))
        grid = next(iter(images.values())).grid
        grid = replace(grid, scene=replace(grid.scene, bounds_origin=origin))
        images = {name: replace(window, grid=grid) for name, window in images.items()}
        found = read_labels(file, images, scene, Columns(**columns))
        return {found.images[name].x: label for name, label in found.labels.items()}

    return labels


def qupath(name, kind="annotation"):
    return {"objectType": kind, "classification": {"name": name}}


def test_qupaths_ignored_classes_are_none(drawn):
    boxes = (qupath("Tumor"), 0, 32), (qupath("Region*"), 0, 16), (qupath("Fold*"), 24, 32)
    assert drawn(*boxes) == {0: "Tumor", 8: "Tumor", 16: "Tumor"}


def test_only_qupath_counts_from_a_slides_bounds(drawn):
    assert drawn((qupath("Tumor"), 0, 8), origin=(16, 0)) == {16: "Tumor"}
    assert drawn(({"label": "Tumor"}, 0, 8), origin=(16, 0)) == {0: "Tumor"}


def test_a_maps_windows_are_no_labels_until_a_person_answers(drawn):
    window = {"label": "a", "confidence": 1, "unfamiliar": False}
    for own in (window, qupath("a", "tile"), qupath("a", "cell")):
        with pytest.raises(InputError, match="only a model's predictions"):
            drawn((own, 0, 8))
    assert drawn((window, 0, 8), (window | {"confidence": None}, 8, 16)) == {8: "a"}
    assert drawn((window | {"metadata": {"truth": "b"}}, 0, 8), label="truth") == {0: "b"}

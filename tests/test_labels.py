"""Label files as Excel, Numbers and pandas save them."""

import csv
import io
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewlabel.data.columns import Columns
from fewlabel.data.labels import sheets
from fewlabel.data.labels.labelled import read_class_folders, read_labels
from fewlabel.data.labels.matching import Matcher
from fewlabel.data.labels.tables import protect, unprotect, write_table
from fewlabel.data.scan import scan
from fewlabel.errors import InputError

NAMES = ("a.png", "sub/b c.png", "e\u0301.png", "=1+1.png", "x/twin.png", "y/twin.png")
EXPECTED = {"a.png": "007", "sub/b c.png": "NA"}


@pytest.fixture
def labels_from(tmp_path):
    folder = tmp_path / "images"
    for name in NAMES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()

    def read(content=None, name="labels.csv", **columns):
        if content is not None:
            content = content.replace("ROOT", str(folder))
            (tmp_path / name).write_bytes(content.encode("utf-8", "surrogateescape"))
        return read_labels(tmp_path / name, scan(folder), folder, Columns(**columns)).labels

    return read


@pytest.mark.parametrize(
    "content",
    [
        "path,label\na.png,007\nsub/b c.png,NA\n=1+1.png,\n",
        "\ufeffPath;Label\r\na.png;007\r\n;\r\nsub\\b c.png;NA\r\n",
        'My labels\n\n,label,path\n0,"007",./a.png\n1, NA ,sub/b c.png\n2,007,a.png\n',
        "a.png,007\npath,label\nsub/b c.png,NA\n",
        "path\tlabel\tnote\na.png\t007\tx, y\nsub/b c.png\tNA\n",
        "sep=;\nFile Name;Class\na.png;007\nb c.png;NA\n",
        "Labels,,\rIMAGE,category,note\ra.PNG,007,\rb c,NA,\r",
        ",picture,label\n1,a.png,007\n0,sub/b c.png,NA\n",
        ",Labels\npath,class\na.png,007\nsub/b c.png,NA\n",
        'path,label,note\na.png,007,"two\nlines"\nsub/b c.png,NA,\n',
        ",label\na.png,007\nsub/b c.png,NA\n",
        "id,file,class,label\n1,ROOT/a.png,x,007\n2,images/sub/b c.png,y,NA\n",
        "path,label\nC:\\Users\\me\\tiles\\a.png,007\nC:\\Users\\me\\tiles\\sub\\b c.png,NA\n",
    ],
)
def test_label_files_as_people_save_them(content, labels_from):
    assert labels_from(content) == EXPECTED


def test_columns_can_be_named(labels_from):
    content = "path,scan,label,Second opinion\nx,a.png,y,007\nx,sub/b c.png,y,NA\n"
    assert labels_from(content, path="scan", label="second opinion") == EXPECTED


def test_accents_match_however_they_are_stored(labels_from):
    assert list(labels_from("path,label\n\u00e9.png,x").values()) == ["x"]


def test_spaces_around_a_class_are_dropped_and_mentioned(labels_from, capsys):
    assert set(labels_from("path,label\na.png,cat\nb c.png,cat \n").values()) == {"cat"}
    assert "reading 'cat ' as 'cat'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.png,cat\n", "no header"),
        ("scan,verdict\na.png,cat\n", "'scan', 'verdict'.*--label-column"),
        ("file,class,category\na.png,cat,pet\n", "line 1.*could each be the label"),
        ('path,label\na.png,"cat\nsub/b c.png,dog\n', "Close the quote"),
        ("path,label\na.png,cat\n./a.png,dog\n", "line 3.*'dog' here and 'cat' above, in line 2"),
        ("path,label\na.png,cat\ngone.png,dog\n", "line 3: 'gone.png' is not an image"),
        ("path,label\ntwin.png,cat\n", "line 2.*could be 'x/twin.png', 'y/twin.png'"),
        ("path,label\na.png,Cat\nb c.png,cat\n", r"line 3.*\(line 2\) only in case or spaces"),
        ("path,label\na.png,red fox\nb c.png,red  fox\n", "only in case or spaces"),
        ("path,label\ntest/a.png,cat\n", "'test/a.png' is not an image"),
        ("path,label\n/old/images/a.png,cat\n/old/test/a.png,cat\n", "line 3.*is not an image"),
        ('path,label,note\na.png,cat,"blurry\nb c.png,dog,\n', "Close the quote"),
        ("path,label\na.png,#N/A\n", "line 2.*spreadsheet's error"),
        ("path,label\na.png,cat,tabby\n", "line 2 has more cells"),
        ("path,label\na.png,caf\udce9\n", "CSV UTF-8"),
        pytest.param("path,label\n" + "a," * 600_000, "a line of over", id="one long line"),
    ],
)
def test_unclear_label_files_are_refused(content, message, labels_from):
    with pytest.raises(InputError, match=message):
        labels_from(content)


def test_excel_workbooks(labels_from, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Labels")
    rows = [["Survey"], [], ["Filename", "Class"], ["a.png", 7], ["b c.png", "NA"], []]
    for row in [*rows, ["x/twin.png", 2.0, "a note"], ["=1+1.png", "None"], ["y/twin.png"]]:
        sheet.append(row)
    sheet["B4"].number_format = "000"
    book.save(tmp_path / "labels.xlsx")
    assert labels_from(name="labels.xlsx") == EXPECTED | {"x/twin.png": "2", "=1+1.png": "None"}
    with pytest.raises(InputError, match="Save it again"):
        labels_from("not a workbook", "labels.xlsx")


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_hugging_face_metadata_is_relative_to_its_own_folder(name, labels_from, tmp_path):
    content = "file_name,label\ntwin.png,1.50\n"
    if name.endswith("jsonl"):
        content = '{"file_name": "twin.png", "label": 1.50}\n\n{"file_name": "a", "label": null}\n'
    (tmp_path / "images" / "twin.png").touch()
    assert labels_from(content, f"images/y/{name}") == {"y/twin.png": "1.50"}
    assert read_class_folders(tmp_path / "images" / "y").labels == {"twin.png": "1.50"}
    with pytest.raises(InputError, match="its folder is no class"):
        read_class_folders(tmp_path / "images")
    with pytest.raises(InputError, match="'specis'"):
        read_class_folders(tmp_path / "images" / "y", Columns(label="specis"))


def test_a_label_file_past_the_limits_is_refused(labels_from, tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "MOST_ROWS", 3)
    monkeypatch.setattr(sheets, "MOST_BYTES", 10_000)
    with pytest.raises(InputError, match="over 3 rows"):
        labels_from("path,label\n" + "a.png,x\n" * 3)
    with zipfile.ZipFile(tmp_path / "labels.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 20_000)
    with pytest.raises(InputError, match="the limit is"):
        labels_from(name="labels.xlsx")


def test_written_cells_stay_text_and_read_back(labels_from, tmp_path):
    rows = [("=1+1.png", "@SUM(A1)"), ("a.png", "-2")]
    write_table(tmp_path / "labels.csv", ("path", "label"), rows)
    written = list(csv.reader((tmp_path / "labels.csv").read_text().splitlines()))
    assert written[1:] == [["'=1+1.png", "'@SUM(A1)"], ["a.png", "-2"]]
    assert labels_from() == dict(rows)


@given(st.text("'=+-@1.a\t "))
def test_protection_is_reversible(cell):
    assert unprotect(protect(cell)) == cell
    assert not protect(cell).startswith(("=", "+", "@", "\t", " "))


words = st.text("abAé 1,;'\"=", min_size=1, max_size=3).map(lambda word: f"x{word}x")
names = st.lists(words, min_size=1, max_size=3).map(lambda parts: "/".join(parts) + ".png")


@given(
    st.sets(names, min_size=1, max_size=8),
    st.sampled_from(["", "./", "tiles/", "/home/me/pictures/", "D:/scans/"]),
    st.sampled_from("/\\"),
)
def test_any_spelling_of_a_whole_path_finds_its_image(images, root, slash):
    paths = {(root + name).replace("/", slash): name for name in images}
    matcher = Matcher(dict.fromkeys(images), paths, folder=Path("tiles"), beside=None)
    assert all(matcher.find(path) == [name] for path, name in paths.items())


@given(st.sets(names, min_size=1, max_size=8), st.sampled_from(["same.png", "other.png"]))
def test_a_bare_name_finds_every_file_that_has_it(others, bare):
    twins = {f"{name}/{bare}" for name in others if len(name) % 2}
    matcher = Matcher(dict.fromkeys(others | twins), [bare], folder=None, beside=None)
    assert set(matcher.find(bare)) == twins


@given(
    table=st.dictionaries(names, words | st.sampled_from(["007", "None", "1.0"]), min_size=1),
    delimiter=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["Labels, as of May"], []]]),
    order=st.permutations(range(4)),
    header=st.sampled_from([("path", "label"), ("FileName", "CLASS"), ("image", "Category")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_any_dialect_gives_the_same_rows(
    table, delimiter, ending, quoting, title, order, header, encoding, tmp_path_factory
):
    rows = [(*header, "", "note"), *((*pair, n, "a, b") for n, pair in enumerate(table.items()))]
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "dialect.csv"
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending, quoting=quoting)
    writer.writerows([*title, *([row[at] for at in order] for row in rows), [""] * 4])
    path.write_bytes(text.getvalue().encode(encoding))
    assert {row.path: row.label for row in sheets.read_rows(path, Columns())} == table

"""The labelling page's server and its file, without a browser."""

import io
import queue
import socket
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fewlabel.data.columns import USUAL_COLUMNS
from fewlabel.data.labels.label_file import LabelFile, class_name
from fewlabel.data.labels.labelled import read_labels
from fewlabel.data.scan import scan
from fewlabel.errors import InputError
from fewlabel.labelling import server
from fewlabel.labelling.app import make_app
from fewlabel.labelling.session import open_session
from fewlabel.options.labelling import LabelOptions

A, B, C, D = (f"down/down0{number}.png" for number in range(4))


@pytest.fixture
def serving(dinov2, data, tmp_path):
    @contextmanager
    def serve(images=data / "train", *, model=dinov2, **asked):
        options = LabelOptions(model, images, tmp_path / "labels.csv", device="cpu", **asked)
        with open_session(options) as session:
            yield make_app(session, "token", finish=lambda: None).test_client()

    return serve


def opened(path, data):
    return LabelFile(path, scan(data / "train"), data / "train", USUAL_COLUMNS)


def as_fit_reads(path, data):
    return read_labels(path, scan(data / "train"), data / "train")


def test_only_the_token_on_this_host_reaches_only_the_images(serving, tmp_path):
    with serving() as client:
        assert client.get("/token/image/47/large").mimetype == "image/jpeg"
        for path in ("/", "/state", "/other/state", "/tokén/", "/static/main.js"):
            assert client.get(path).status_code == 403
        assert client.post("/other/answer", json={"ids": [0], "label": "a"}).status_code == 403
        assert client.get("/token/state", headers={"Host": "example.org"}).status_code == 400
        for path in (
            "image/48/large",
            "image/-1/full",
            "image/../../labels.csv",
            "static/../app.py",
        ):
            assert client.get(f"/token/{path}").status_code == 404
        for ids in ([], [-1], [48], ["../labels.csv"]):
            assert client.post("/token/answer", json={"ids": ids, "label": "a"}).status_code == 400
        assert client.post("/token/answer", data='{"ids":[0],"label":"a"}').status_code == 415
    assert (tmp_path / "labels.csv").read_text() == "path,label\n"


def test_deep_and_many_band_images_are_shown_readably(serving, tmp_path):
    (folder := tmp_path / "deep").mkdir()
    for number in range(4):
        values = np.random.default_rng(number).integers(300, 900, (20, 30, 7), dtype=np.uint16)
        values[0, 0] = 9000  # a hot pixel, which sets the range
        values[10:, :, 3] += 1500
        tifffile.imwrite(folder / f"{number}.tif", values, planarconfig="contig")

    def shown(*bands):
        with serving(folder, show_bands=bands) as client:
            return np.asarray(Image.open(io.BytesIO(client.get("/token/image/0/full").data)))

    assert shown().shape == (20, 30, 3) and 60 < shown().mean() < 190
    red = shown(4, 3, 2)[..., 0]
    assert red[10:].mean() > red[:10].mean() + 50
    with pytest.raises(InputError, match="--show-bands takes three"):
        shown(8, 1, 2)


def test_a_spreadsheets_file_keeps_its_form(data, tmp_path):
    original = (
        '\ufeffField notes;;\r\nNote;File;Class\r\n"two\r\nlines";down\\down00.png;"a"\r\n'
        "mine;down01.png;\r\n"
    ).encode()
    (path := tmp_path / "labels.csv").write_bytes(original)
    path.chmod(0o640)
    file = opened(path, data)
    assert file.asked == [B]
    changes = [file.assign([B], "b;"), file.assign([C], "=1+1")]
    expected = original.replace(b"01.png;", b'01.png;"b;"') + f";{C};'=1+1\r\n".encode()
    assert path.read_bytes() == expected and path.stat().st_mode & 0o777 == 0o640
    assert as_fit_reads(path, data).labels == file.labelled.labels == {A: "a", B: "b;", C: "=1+1"}
    with pytest.raises(InputError, match="already labelled"):
        file.assign([A], "other")
    changes += [file.relabel([A, B], "d"), file.replace_class("d", "e", note_old=False)]
    assert as_fit_reads(path, data).labels == {A: "e", B: "e", C: "=1+1"}
    for change in reversed(changes):
        file.revert(change)
    assert path.read_bytes() == original


def test_an_edit_by_another_program_is_kept(data, tmp_path):
    file = opened(path := tmp_path / "labels.csv", data)
    change = file.assign([A, D], "a")
    path.write_text(f"label,note,path\nb,,{B}\na,,{A}\na,mine,{D}")
    file.assign([C], "c")
    file.revert(change)
    assert path.read_text() == f"label,note,path\nb,,{B}\n,mine,{D}\nc,,{C}\n"


def test_an_image_with_two_rows_is_changed_in_both(data, tmp_path):
    (path := tmp_path / "labels.csv").write_text(f"path,label\n{A},\n{A},a\n{A},a\n")
    file = opened(path, data)
    change = file.relabel([A], "b")
    assert path.read_text() == f"path,label\n{A},\n{A},b\n{A},b\n"
    file.revert(change)
    assert path.read_text() == f"path,label\n{A},\n{A},a\n{A},a\n"


def test_undo_spares_a_row_that_was_edited_since(data, tmp_path):
    file = opened(path := tmp_path / "labels.tsv", data)
    change = file.assign([A], "a")
    assert path.read_text() == f"path\tlabel\n{A}\ta\n"
    path.write_text(f"path\tlabel\n{A}\tcorrected\n")
    assert file.revert(change) == {}
    assert as_fit_reads(path, data).labels == {A: "corrected"}


def test_new_rows_follow_the_old_ones_or_are_refused(data, tmp_path):
    (path := tmp_path / "labels.csv").write_text(f"id,picture,label\n1,{A},a\n")
    opened(path, data).assign([B], "b")
    assert path.read_text().endswith(f"\n,{B},b\n")
    path.write_text(f'path,label,note\n{A},a,"open')
    with pytest.raises(InputError, match="quote is left open"):
        opened(path, data)


def test_images_confirmed_together_are_marked_so(serving, data, tmp_path):
    with serving() as client:
        for verb, ids in (("answer", [0]), ("confirm", [1, 2, 3]), ("confirm", [4])):
            assert client.post(f"/token/{verb}", json={"ids": ids, "label": "a"}).status_code == 200
    labelled = as_fit_reads(tmp_path / "labels.csv", data)
    assert (len(labelled), len(labelled.groups), len({*labelled.groups.values()})) == (5, 4, 2)


@given(st.lists(st.text(" aA\n\t\"',=#é", min_size=1, max_size=4), min_size=1, max_size=3))
def test_whatever_is_typed_reads_back(data, tmp_path_factory, typed):
    file = opened(path := tmp_path_factory.mktemp("typed") / "labels.csv", data)
    for name, text in zip((A, B, C), filter(str.strip, typed), strict=False):
        file.assign([name], class_name(text, file.classes))
    assert as_fit_reads(path, data).labels == file.labelled.labels


def test_what_cannot_be_served_is_refused_at_once(cli, data, dinov2, tmp_path):
    words = ["label", dinov2, data / "train", "--no-browser", "--labels"]
    assert "only CSV files" in cli(*words, tmp_path / "labels.xlsx").err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli(*words, tmp_path / "labels.csv", "--port", taken.getsockname()[1])
    assert outcome.status == 2 and "--port" in outcome.err and not any(tmp_path.iterdir())


@pytest.mark.parametrize("text", [None, "", "path,label\n"])
def test_a_link_to_the_file_stays_a_link(text, data, tmp_path):
    (link := tmp_path / "labels.csv").symlink_to(real := tmp_path / "shared.csv")
    if text is not None:
        real.write_text(text)
    opened(link, data).assign([A], "a")
    assert link.is_symlink() and real.read_text() == f"path,label\n{A},a\n"


def test_the_browser_is_given_a_private_file_and_not_the_token(monkeypatch, capsys):
    given, seen = queue.Queue(), {}

    def look():
        seen["argument"] = given.get(timeout=10)
        page = seen["page"] = Path(url2pathname(urlparse(seen["argument"]).path))
        seen.update(text=page.read_text(), mode=page.parent.stat().st_mode)

    monkeypatch.setattr(server.webbrowser, "open", given.put)
    monkeypatch.setattr(server, "make_app", lambda *_, **__: None)
    monkeypatch.setattr(server, "make_server", lambda *_, **__: SimpleNamespace(serve_forever=look))
    with server.listen(0) as listener:
        server.serve(
            SimpleNamespace(file=SimpleNamespace(path="a.csv")), listener, None, browser=True
        )
    address = capsys.readouterr().err.split()[2]
    assert f"url={address}" in seen["text"] and address.split("/")[3] not in seen["argument"]
    assert not seen["mode"] & 0o077 and not seen["page"].exists()


def test_the_page_answers_in_another_tools_file_as_that_tool_would(data, tmp_path):
    (path := tmp_path / "labels.csv").write_text(
        "File,RelativePath,label,animal_id\ndown00.png,down,-1,7\ndown01.png,down,a,7\n"
    )
    file = opened(path, data)
    assert file.asked == [A]
    for name in (A, C):
        file.assign([name], "b")
    assert path.read_text().endswith(
        "down00.png,down,b,7\ndown01.png,down,a,7\ndown02.png,down,b,\n"
    )
    assert (
        file.labelled.groups == as_fit_reads(path, data).groups == dict.fromkeys((A, B), "animal=7")
    )


def test_a_file_of_several_classes_an_image_is_not_reopened_as_one_of_single_ones(data, tmp_path):
    (path := tmp_path / "labels.csv").write_text(f"path,label\n{A},rust;scab\n")
    with pytest.raises(InputError, match="--multi-label"):
        opened(path, data)

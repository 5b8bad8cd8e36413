"""`distill`: a student that is a run like any other."""

import signal

import pytest
from narrow import narrow_networks
from samples import write_classes

import fewlabel
from fewlabel.methods.distillation import Distillation

pytestmark = pytest.mark.xdist_group("distill")


@pytest.fixture(scope="module")
def lesson(tmp_path_factory):
    """Images, a teacher that knows them, and an untrained network."""
    root = tmp_path_factory.mktemp("distill")
    names = write_classes(root / "images", count=40, seed=3)
    labels = {name: name.split("/")[0] for name in names[::4]}
    options = {"init": None, "steps": 0, "image_size": 16}
    fewlabel.fit(root / "images", labels, root / "teacher", report=False, **options)
    with narrow_networks():
        fewlabel.pretrain(root / "images", root / "start", **options)
    return root


def words(lesson, out, steps):
    own = ["--student", lesson / "start", "--image-size", 16, "--steps", steps]
    return ["distill", lesson / "teacher", lesson / "images", "--out", out, *own]


def test_the_student_gives_the_teachers_answers_for_images_it_never_met(
    cli, lesson, data, tmp_path, monkeypatch
):
    def noting(self, batch):
        seen.update(batch.labels.tolist())
        return plain(self, batch)

    plain, seen = Distillation.loss, set()
    monkeypatch.setattr(Distillation, "loss", noting)
    result = cli(*words(lesson, tmp_path, 30), "--json").json
    assert (result["images"], result["held_out"]) == (120, 12) and seen == set(range(12, 120))
    assert result["agreement"]["low"] < result["agreement"]["accuracy"] > 0.8
    teacher, student = (
        fewlabel.predict(run, data / "test") for run in (lesson / "teacher", tmp_path)
    )
    assert sum(a == b for a, b in zip(teacher.labels, student.labels, strict=True)) >= 15
    assert fewlabel.audit(tmp_path, data / "test").drifted is False
    fewlabel.report(tmp_path)
    assert "Agreement with the teacher" in (tmp_path / "report.html").read_text()
    exported = fewlabel.export(tmp_path, tmp_path / "timm", format="timm")
    assert exported.agreement == result["agreement"]["accuracy"]
    assert f"{exported.agreement:.1%}" in exported.notes[-1]
    assert "already finished" in cli(*words(lesson, tmp_path, 30)).err


def test_a_stopped_student_goes_on_to_the_same_weights(cli, lesson, tmp_path, signal_at):
    assert cli(*words(lesson, tmp_path / "whole", 4)).status == 0
    signal_at(1, signal.SIGINT)
    assert cli(*words(lesson, tmp_path / "parts", 4)).status == 1
    assert "Resuming after step 2" in cli(*words(lesson, tmp_path / "parts", 4)).err
    whole, parts = ((tmp_path / n / "model.safetensors").read_bytes() for n in ("whole", "parts"))
    assert whole == parts


def test_what_cannot_be_distilled_is_refused(lesson, data, tmp_path):
    for teacher, images, out, message in [
        ("start", lesson / "images", tmp_path / "a", "does not classify"),
        ("teacher", data / "test", tmp_path / "b", "at least 20 readable"),
        ("teacher", lesson / "images", lesson / "teacher", "teacher's own folder"),
    ]:
        with pytest.raises(fewlabel.InputError, match=message):
            fewlabel.distill(lesson / teacher, images, out, student=lesson / "start", steps=1)

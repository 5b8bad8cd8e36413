import tarfile
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import Dataset, pixels, uid
from pydicom.encaps import encapsulate
from samples import CLASSES, stripes

import fewlabel
from fewlabel.data.images import dicom
from fewlabel.data.images.decode import decode_whole, decoded_or_reason
from fewlabel.data.images.opening import opened
from fewlabel.data.labels.labelled import read_labels
from fewlabel.data.scan import scan
from fewlabel.data.scenes.tiling import Tiling

SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"  # those that its package holds
RAMP = np.arange(0, 4096, 64, dtype=np.uint16).reshape(8, 8)


def write(file, values=RAMP, kind="MONOCHROME2", bits=12, **fields):
    header = Dataset()
    header.SOPClassUID = uid.SecondaryCaptureImageStorage
    header.set_pixel_data(values, kind, bits)
    header.update(fields)
    header.save_as(file, enforce_file_format=True)
    return header


def read(file, stack="first"):
    with opened(file, stack=stack) as raster:
        return raster.upright().squeeze()


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_a_window_is_applied_after_the_rescale_as_pydicom_does(tmp_path, function):
    window = {"WindowCenter": [400, 0], "WindowWidth": [900, 5], "VOILUTFunction": function}
    header = write(tmp_path / "a", RescaleSlope=0.5, RescaleIntercept=-1024, **window)
    shown = pixels.apply_voi_lut(pixels.apply_modality_lut(RAMP, header), header)
    assert np.abs(read(tmp_path / "a") - (shown + 1024) / (4095 / 2) * 255).max() < 0.51


def test_without_a_window_values_keep_their_units_and_a_picture_model_stretches_them(tmp_path):
    write(tmp_path / "a", RescaleSlope=2, RescaleIntercept=-1024)
    assert (read(tmp_path / "a") == RAMP * 2.0 - 1024).all()
    seen = decode_whole(tmp_path / "a", side=8).pixels
    assert (seen[0, 0, 0], seen[-1, -1, 0]) == (0, 255)


@pytest.mark.parametrize("centres", [(None, None), (1000, 3096)])
def test_monochrome1_looks_as_its_positive_does(tmp_path, centres):
    write(tmp_path / "positive", WindowCenter=centres[0], WindowWidth=700)
    write(
        tmp_path / "negative", 4095 - RAMP, "MONOCHROME1", WindowCenter=centres[1], WindowWidth=700
    )
    assert (read(tmp_path / "negative") == read(tmp_path / "positive")).all()


def test_a_table_of_grey_levels_and_an_enhanced_frames_settings_are_used(tmp_path):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, 8])
    table.add_new("LUTData", "OW", (255 - np.arange(4096, dtype="<u2") // 16).tobytes())
    write(tmp_path / "table", VOILUTSequence=[table])
    assert (read(tmp_path / "table") == 255 - RAMP // 16).all()
    frames = [Dataset(), Dataset()]
    for frame, intercept in zip(frames, (10, 30), strict=True):
        frame.PixelValueTransformationSequence = [Dataset()]
        frame.PixelValueTransformationSequence[0].RescaleIntercept = intercept
    write(tmp_path / "frames", np.stack([RAMP, RAMP]), PerFrameFunctionalGroupsSequence=frames)
    for stack, added in (("first", 10), ("mean", 20), ("max", 30)):
        assert (read(tmp_path / "frames", stack) == RAMP + added).all()


@pytest.mark.parametrize(
    ("one", "other"),
    [
        *(("MR_small", f"MR_small_{n}") for n in ("RLE", "bigendian", "jp2klossless")),
        ("MR_small", "MR_small_jpeg_ls_lossless"),
        ("SC_rgb_rle", "SC_rgb_jpeg_gdcm"),
        ("SC_rgb_rle", "SC_rgb_rle_16bit"),
    ],
)
def test_lossless_compressions_give_the_same_pixels(one, other):
    assert (read(SAMPLES / f"{one}.dcm") == read(SAMPLES / f"{other}.dcm")).all()


@pytest.mark.parametrize("name", ["jls_lossy_line", "jls_lossy_sample", "dcmtk_+eb+cy+n1"])
def test_lossy_colours_are_red_green_and_blue(name):
    gaps = read(SAMPLES / f"SC_rgb_{name}.dcm") - read(SAMPLES / "SC_rgb_rle.dcm").astype(int)
    assert np.abs(gaps).mean() < 10


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless])
def test_signed_values_survive_a_codec_that_knows_no_sign(tmp_path, syntax):
    values = RAMP.astype(np.int16) - 2000
    header, stored = write(tmp_path / "a", values, bits=16), values.view(np.uint16)
    if syntax == uid.JPEGLSLossless:
        packed = imagecodecs.jpegls_encode(stored)
    else:
        packed = imagecodecs.ljpeg_encode(stored, bitspersample=16)
    header.file_meta.TransferSyntaxUID, header.PixelData = syntax, encapsulate([bytes(packed)])
    header.save_as(tmp_path / "a", enforce_file_format=True)
    assert (read(tmp_path / "a") == values).all()


def test_files_are_found_without_an_extension_or_a_preamble(tmp_path):
    (folder := tmp_path / "disc").mkdir()
    for name in ("IM0001", "1.2.840.17", "a.dcm", "DICOMDIR"):
        header = write(folder / name)
    del header.file_meta
    header.preamble = None
    header.save_as(folder / "old", implicit_vr=True)
    (folder / "README").write_text("not an image")
    with tarfile.open(tmp_path / "disc.tgz", "w:gz") as archive:
        for file in folder.iterdir():
            archive.add(file, file.name)
    for source in (folder, tmp_path / "disc.tgz"):
        images = scan(source)
        assert list(images) == ["1.2.840.17", "IM0001", "a.dcm", "old"]
        assert all((read(origin) == RAMP).all() for origin in images.values())
    assert list(scan(folder / "IM0001")) == ["IM0001"]


def test_a_file_that_cannot_be_read_says_why(monkeypatch):
    assert "no image" in decoded_or_reason(read, SAMPLES / "rtplan.dcm")
    assert "less than expected" in decoded_or_reason(read, SAMPLES / "MR_truncated.dcm")
    dicom._pydicom.cache_clear()
    monkeypatch.setattr("fewlabel.errors.find_spec", lambda name: None)
    assert "pip install pydicom" in decoded_or_reason(read, SAMPLES / "CT_small.dcm")


def test_the_patient_is_the_group_unless_the_user_gives_one(tmp_path):
    patients = dict(zip("abcdefg", [*"77778", "Anonymous", "Anonymous"], strict=True))
    for name, patient in patients.items():
        write(tmp_path / name, PatientID=patient)
    rows = "path,label,group\na,x,\nb,y,\nc,x,mine\nd,x,like e\ne,x,like e\nf,x,\ng,x,\n"
    (tmp_path / "labels.csv").write_text(rows)
    labelled = read_labels(tmp_path / "labels.csv", scan(tmp_path), tmp_path)
    groups = dict(zip(patients, labelled.related(patients), strict=True))
    assert groups["a"] == groups["b"] == groups["d"]
    assert len({groups[name] for name in "acefg"}) == 5


@pytest.mark.usefixtures("five_folds")
def test_a_run_holds_patients_out_and_keeps_no_name_or_id(tmp_path, dinov2, capsys):
    random, images, rows = np.random.default_rng(0), tmp_path / "images", []
    images.mkdir()
    for number in range(15):
        kind, patient = CLASSES[number % 3], number // 3
        values = stripes(kind, random)[..., 0].astype(np.uint16) * 16
        write(images / f"IM{number}", values, PatientID=f"SECRET{patient}", PatientName="Secret^Al")
        rows.append(f"IM{number},{kind}")
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows[:10]]))
    (tmp_path / "test.csv").write_text("\n".join(["path,label", *rows[10:]]))
    run, options = tmp_path / "run", {"init": dinov2, "steps": 0, "image_size": 16}
    result = fewlabel.fit(
        images, tmp_path / "labels.csv", run, test=tmp_path / "test.csv", **options
    )
    assert "the 10 labels make 4 groups" in " ".join(result.notes)
    assert result.test.count == 3  # the others' patient has a label
    assert {"report.html", "model.json"} <= {file.name for file in run.iterdir()}
    written = b"".join(file.read_bytes() for file in run.iterdir())
    assert b"secret" not in (written + "".join(capsys.readouterr()).encode()).lower()


def test_the_windows_of_one_patients_files_are_one_group(tmp_path):
    for name, patient in zip("abc", "778", strict=True):
        write(tmp_path / f"{name}.dcm", PatientID=patient)
    (tmp_path / "l.csv").write_text('path,label\na.dcm,x\n"b.dcm#x=0,y=0,size=4",y\nc.dcm,x\n')
    labelled = read_labels(tmp_path / "l.csv", scan(tmp_path, tiling=Tiling(4, 4)), tmp_path)
    groups = labelled.related(labelled.images)
    assert len(set(groups[:5])) == 1 and len(set(groups)) == 2

"""`distill`: a small, quick model that gives a fitted model's answers."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fewlabel.commands.summaries import interval, skipped_summary
from fewlabel.data.images.fingerprints import content_digest, fingerprint
from fewlabel.data.images.origins import Images
from fewlabel.data.scan import in_sample_order, scan
from fewlabel.errors import InputError
from fewlabel.features.store import FeatureStore
from fewlabel.models.architectures import with_channels
from fewlabel.models.bundle import Bundle, identify, load_bundle, ready_for
from fewlabel.options.learning import DistillOptions
from fewlabel.options.shared import MemoryOptions
from fewlabel.pipeline.distill import distill, flips_of, student_size
from fewlabel.pipeline.run import working_in
from fewlabel.results import DistillResult, FitResult, skipped_list
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.process_group import on_first, require_alike
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import LEARNT_MODEL, MODEL_WEIGHTS
from fewlabel.storage.evidence import Evidence
from fewlabel.storage.record import CONTENTS, RunFolder, RunRecord, read_record
from fewlabel.storage.training_run import TrainingRun
from fewlabel.tasks import task_for


def run(options: DistillOptions) -> DistillResult:
    teacher, earlier = load_bundle(options.run), read_record(options.run)
    if not teacher.classifier or teacher.encoder.takes_embeddings:
        raise InputError(
            f"{options.run} does not classify images. Give a run that `fit` made of them."
        )
    task_for(teacher.classifier.syntax).require("distill")
    # In the teacher's order, so that the images which it has read come first.
    tested = set(earlier.sources.left_out if earlier and earlier.sources else ())
    found = scan(options.images, tiling=teacher.tiling)
    images = {name: each for name, each in found.items() if name not in tested}
    teacher = ready_for(teacher, images)
    data: dict[str, str | None] = {"images": fingerprint(images)}
    data[CONTENTS] = on_first(content_digest)(images)
    require_alike(data, "the images")
    recorded = {
        "command": "distill",
        "RUN": identify(str(options.run)),
        "--student": identify(options.student),
        "--image-size": options.image_size,
        **options.length.options(),
        **options.recorded(),
    }
    with working_in(options.out):
        asked = RunRecord(data=data, options=recorded)
        saved = read_record(options.out)
        folder = RunFolder(
            options.out, asked, saved and saved.recognising(data, {"images": images})
        )
        if isinstance(result := folder.record.result, DistillResult):
            say(f"The run in {options.out} is already finished.")
            return replace(result, model=str(options.out))
        images = in_sample_order(images, earlier.seed if earlier else 0)
        return _distill(teacher, earlier, images, folder, options)


def _distill(
    teacher: Bundle,
    earlier: RunRecord | None,
    images: Images,
    folder: RunFolder,
    options: DistillOptions,
) -> DistillResult:
    store = FeatureStore(select_hardware(**options.values_of(MemoryOptions)), quick=True)
    training = TrainingRun(folder, folder.path / LEARNT_MODEL, store, options)
    student = _load_student(options.student, teacher, options.image_size)
    augmentation = flips_of(earlier.recipe if earlier else None)
    done = distill(teacher, student, images, augmentation, options.length, options.seed, training)
    folder.save_model(done.student)
    fitted = earlier.result if earlier and isinstance(earlier.result, FitResult) else None
    answered, notes = len(done.lesson.images), done.notes
    if answered < (readable := len(images.keys() - store.skipped.keys())):
        notes.append(
            f"The teacher had time for {answered:,} of the {readable:,} images. It remembers "
            "them, so another run with a longer --budget goes further."
        )
    assert done.student.classifier
    result = DistillResult(
        classes=list(done.student.classifier.classes),
        images=answered,
        held_out=done.lesson.held_out,
        agreement=done.agreement,
        teacher_estimate=fitted.estimate if fitted else None,
        speed_up=done.speed_up,
        bytes=on_first(_size)(folder.path / MODEL_WEIGHTS),
        image_size=done.student.image_size,
        steps=done.training.steps,
        skipped=skipped_list(store.skipped),
        notes=notes,
        model=str(folder.path),
    )
    where = str(options.images.resolve()) if isinstance(options.images, Path) else None
    folder.save_stage(evidence=Evidence(where), result=result)
    on_first(shutil.rmtree)(training.destination)
    return result


def _load_student(name: str, teacher: Bundle, image_size: int | None) -> Bundle:
    """It keeps its own normalisation, and sees the bands and the crop that the teacher does."""
    say(f"Loading {name}.")
    loaded = load_bundle(name).plain
    spec, encoder = with_channels(loaded.spec, loaded.encoder, teacher.encoder.channels)
    own = {"mean": loaded.preprocessing.mean, "std": loaded.preprocessing.std}
    size = max(1, round(student_size(teacher) / encoder.patch_size)) * encoder.patch_size
    preprocessing = teacher.preprocessing.model_copy(update=own)
    return Bundle(spec, encoder, preprocessing, tiling=teacher.tiling).at_size(image_size or size)


def _size(file: Path) -> int:
    return file.stat().st_size


def summary(result: DistillResult, options: DistillOptions) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    yield (
        f"On {result.held_out:,} images that it did not train on, the student gave the teacher's "
        f"answer for {interval(result.agreement)}."
    )
    yield (
        f"It is {result.speed_up:.1f} times as fast here, and takes {result.bytes / 1e6:.1f} MB, "
        f"at {result.image_size} px."
    )
    yield from result.notes
    yield "Agreement is not accuracy. To measure that, label a sample for `fewlabel audit`."
    yield f"Model: {result.model}"

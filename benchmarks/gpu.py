"""All that should run on a GPU, with no network: the device's tests, a `fit`, and speeds.

python benchmarks/gpu.py OUT [--collection FOLDER] [--only PART ...] [--rehearse]

It writes OUT/gpu.json. Without a collection, which has class folders in `train` and `test`, it
draws one. If the default encoders are not in the Hugging Face cache, random weights stand in for
them, and accuracy then means nothing. --rehearse takes a shorter run, and allows a CPU.
"""

import argparse
import csv
import json
import os
import random
import shutil
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ["HF_HUB_OFFLINE"] = "1"  # before huggingface_hub is imported

import numpy as np
import torch
from collection import Collection
from common import fewlabel as command
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

from fewlabel import InputError
from fewlabel.data.scan import first, scan
from fewlabel.features.extract import embed_images, seconds_per_image
from fewlabel.models.bundle import load_bundle, save_bundle
from fewlabel.options.learning import COMPANION, DEFAULT_START
from fewlabel.recipes.build import random_start
from fewlabel.runtime.hardware import select_hardware

ROOT = Path(__file__).parents[1]
_SIDE = 128


@dataclass(frozen=True)
class Setting:
    out: Path
    collection: Path
    stand_ins: list[Path]  # for the default encoders, if those are not here
    is_rehearsal: bool


def tests(setting: Setting) -> dict:
    files = ["tests/test_fast_paths.py", "tests/test_contract.py"]
    chosen = "held_on_the_device" if setting.is_rehearsal else "cuda or gpu"
    words = ["pytest", "-q", "--tb=short", "-n", "auto", "--maxprocesses", "8", "-k", chosen]
    done = subprocess.run(
        [sys.executable, "-m", *words, *files], cwd=ROOT, stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stdout)
    return {"summary": done.stdout.splitlines()[-1]}


def fit(setting: Setting) -> dict:
    train, test = setting.collection / "train", setting.collection / "test"
    run, labels = setting.out / "run", setting.out / "labels.csv"
    with labels.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *Collection(train, []).draw(0).items()])
    options = [f"--init={each}" for each in setting.stand_ins]
    options.append("--budget=40s" if setting.is_rehearsal else "--budget=4m")
    shutil.rmtree(run, ignore_errors=True)  # an earlier call's, which would be resumed
    done = command("fit", train, "--labels", labels, "--test", test, "--out", run, *options)
    record = json.loads((run / "run.json").read_text())
    return {
        "images": done.result["images"],
        "accuracy": done.result["test"]["accuracy"],
        "frozen_accuracy": done.result["start"]["test"]["accuracy"],
        "peak_gigabytes": done.peak_gigabytes,
        **{stage: record.get(stage) for stage in ("tuning", "training", "reading")},
    }


def reading(setting: Setting) -> dict:
    """Images a second from the files, and through the encoder alone. The rest is waiting."""
    encoder, hardware = load_bundle(str([*setting.stand_ins, DEFAULT_START][0])), select_hardware()
    images, found = (
        first(scan(setting.collection / "train"), 64 if setting.is_rehearsal else 4000),
        {},
    )
    for size in (112, 224):
        model = encoder.at_size(size)
        alone, began = 1 / seconds_per_image(model, hardware), time.monotonic()
        embed_images(model, images, hardware, {})
        found[f"{size} px"] = {
            "from_files": len(images) / (time.monotonic() - began),
            "alone": alone,
        }
    return found


def training(setting: Setting) -> dict:
    """Beside lightly, without compiling, which would take most of the ten minutes."""
    options = ["msn-224", "nnclr-224", "--batch-size", "192"]
    if setting.is_rehearsal:
        options = ["nnclr-32", "--batch-size", "4", "--rounds", "1"]
    script = [sys.executable, ROOT / "benchmarks/speed.py", "--eager", "--out", setting.out]
    subprocess.run([*script, *options], check=True, stdout=subprocess.DEVNULL)
    return {each["workload"]: each for each in json.loads((setting.out / "speed.json").read_text())}


PARTS = {part.__name__: part for part in (tests, fit, reading, training)}


def draw_collection(folder: Path, count: int) -> Path:
    """scikit-learn's digits, in white on crops of its two photos."""
    digits, chance = load_digits(), random.Random(0)
    photos = [Image.fromarray(each // 2) for each in load_sample_images().images]
    for number in range(count):
        row, left, top = number % len(digits.images), chance.randrange(500), chance.randrange(290)
        picture = chance.choice(photos).crop((left, top, left + _SIDE, top + _SIDE))
        digit = Image.fromarray(np.uint8(digits.images[row] * 15))
        picture.paste("white", mask=digit.resize(picture.size, Image.Resampling.BICUBIC))
        path = folder / ("train" if row % 5 else "test") / f"{digits.target[row]}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)
    return folder


def stand_ins(folder: Path) -> list[Path]:
    try:
        load_bundle(DEFAULT_START), load_bundle(COMPANION)
    except InputError:
        for name, architecture in (("vit", "vit-small/14"), ("resnet", "resnet18")):
            save_bundle(random_start(architecture, image_size=224, seed=0), folder / name)
        return [folder / "vit", folder / "resnet"]
    return []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--collection", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if not (torch.cuda.is_available() or args.rehearse):
        sys.exit("There is no CUDA GPU here. To try the same steps on a CPU, add --rehearse.")
    args.out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as scratch:
        os.environ["FEWLABEL_CACHE"] = f"{scratch}/cache"
        count = 300 if args.rehearse else 5000
        collection = args.collection or draw_collection(Path(scratch, "digits"), count)
        setting = Setting(args.out, collection, stand_ins(Path(scratch)), args.rehearse)
        found = {
            "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
            "cores": os.cpu_count(),
            "torch": torch.__version__,
            "weights": "random" if setting.stand_ins else "public",
            "failed": [],
        }
        for name in args.only:
            began = time.monotonic()
            try:
                found[name] = PARTS[name](setting) | {"seconds": time.monotonic() - began}
            except (Exception, SystemExit):  # the other parts are still worth the node's time
                traceback.print_exc()
                found["failed"].append(name)
            (args.out / "gpu.json").write_text(json.dumps(found, indent=2))
    print(f"Wrote {args.out / 'gpu.json'}.")
    if found["failed"]:
        sys.exit(f"These parts failed: {', '.join(found['failed'])}.")


if __name__ == "__main__":
    main()

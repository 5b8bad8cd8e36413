"""The demo's images: the handwritten digits that ship with scikit-learn.

Collected and labelled by E. Alpaydin and C. Kaynak (1998), for the UCI repository.
"""

from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from fewlabel.data.labels.tables import write_table
from fewlabel.errors import InputError
from fewlabel.runtime.files import require_writable

_LABELS_A_CLASS = 5
_TEST_EVERY = 4
_CREDIT = "fewlabel-demo.txt"  # which also tells this folder from a user's own


def write_digits(folder: Path) -> tuple[Path, Path, Path]:
    """Lay the digits out as a user's data; return the images, the labels and the test folder."""
    from sklearn.datasets import load_digits

    images, labels, test = folder / "images", folder / "labels.csv", folder / "test"
    require_writable(labels)
    if folder.exists() and not (folder / _CREDIT).exists():
        raise InputError(f"{folder} exists, and the demo would write there. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _CREDIT).write_text("Collected and labelled by E. Alpaydin and C. Kaynak (1998).\n")
    digits = load_digits()
    rows, labelled = [], Counter[int]()
    # The set is ordered by writer; a fixed shuffle spreads the labels over them.
    for turn, number in enumerate(np.random.RandomState(0).permutation(len(digits.target))):
        digit, name = digits.target[number], f"{number:04}.png"
        path = images / name if turn % _TEST_EVERY else test / str(digit) / name
        if path.parent == images and labelled[digit] < _LABELS_A_CLASS:
            labelled[digit] += 1
            rows.append((name, str(digit)))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[number] * 255 / 16).round().astype(np.uint8)).save(path)
    write_table(labels, ("path", "label"), rows)
    return images, labels, test

"""Download the wheels that `make gpu` needs on a node with no network.

python benchmarks/bundle.py WHEELS [--python-version 3.12]

They are the versions that are installed here, for Linux on x86-64. The node must have `USUAL`.
"""

import argparse
import platform
import subprocess
import sys
from importlib.metadata import requires, version

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

USUAL = {"torch", "torchvision", "numpy", "scipy", "scikit-learn", "matplotlib", "pillow"}
# lightly imports lightning-utilities, but lists only pytorch-lightning, which we leave out.
_FOR_TESTS = ("pytest", "pytest-xdist", "hypothesis", "lightly", "lightning-utilities")
_NEVER_IMPORTED = {"pytorch-lightning", "hydra-core"}  # by the parts of lightly that we time
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014")


def needed_by(package: str) -> set[str]:
    """Its dependencies, and theirs, that a node may lack."""
    listed = map(Requirement, requires(package) or ())
    names = {
        canonicalize_name(each.name)
        for each in listed
        if not each.marker or each.marker.evaluate({"extra": ""})
    }
    names -= USUAL | _NEVER_IMPORTED
    return names.union(*map(needed_by, names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels")
    parser.add_argument("--python-version", default=platform.python_version())
    args = parser.parse_args()
    names = set(_FOR_TESTS).union(*map(needed_by, ("fewlabel", *_FOR_TESTS)))
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    command += ["--only-binary=:all:", "--python-version", args.python_version]
    command += [f"--platform={each}_x86_64" for each in _PLATFORMS]
    pinned = [f"{name}=={version(name)}" for name in sorted(names)]
    subprocess.run([*command, "--dest", args.wheels, *pinned], check=True)


if __name__ == "__main__":
    main()

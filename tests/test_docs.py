import re
import shutil
from pathlib import Path

import pytest
import typer

import fewlabel
from fewlabel.cli.main import app
from fewlabel.methods import METHODS
from fewlabel.recipes.recipe import recipe_from

DOCS = Path(__file__).parent.parent / "docs"


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_public_surface_is_listed():
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for c in commands for p in c.params for flag in p.opts if flag.startswith("--")}
    text = (DOCS / "api.md").read_text()
    assert len(flags) > 15
    assert [name for name in [*flags, *fewlabel.__all__] if name not in text] == []


@pytest.mark.parametrize("method", METHODS)
def test_every_recipe_key_is_described(method):
    text = (DOCS / "methods.md").read_text()
    assert [key for key in recipe_from({"method": method}).flat() if f"`{key}`" not in text] == []


def test_the_examples_run(cli, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data / "train", "images")
    for name in ("labels.csv", "more.csv"):
        shutil.copy(data / "labels.csv", name)
    exec(example("api.md", "python"))
    assert cli(*example("fit.md", "sh").split()[1:], "--json").json["labelled"] == 12
    Path("mine.toml").write_text(example("methods.md", "toml"))
    assert fewlabel.pretrain("images", "lars", recipe="mine.toml", init=None, steps=2).loss > 0

import re
import shutil
from pathlib import Path

import pytest

import fewlabel
from fewlabel.evaluation.study import STUDIES
from fewlabel.methods import METHODS
from fewlabel.recipes.recipe import BUILT_IN, recipe_from

pytestmark = pytest.mark.usefixtures("five_folds")
README = Path(__file__).parent.parent / "README.md"
DOCS = README.parent / "docs"


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def commands_in(*pages):
    """The words after `fewlabel` in the pages' `sh` blocks, each command once."""
    blocks = re.findall("```sh\n(.*?)```", "".join(page.read_text() for page in pages), re.DOTALL)
    lines = re.findall("^fewlabel ([^#\n]*)", "".join(blocks), re.MULTILINE)
    return list(dict.fromkeys(tuple(line.split()) for line in lines))


@pytest.mark.parametrize("method", METHODS)
def test_every_recipe_key_is_described(method):
    text = (DOCS / "recipes.md").read_text()
    described = set(re.findall(r"`([\w.]+)`", text))
    described |= {name.replace("msn.", "msn-nn.") for name in described}  # it has all of MSN's
    keys = recipe_from({"method": method}).flat()
    assert [key for key in keys if not {key, key.removeprefix(f"{method}.")} & described] == []


def test_every_built_in_study_and_paper_recipe_is_listed():
    text = (DOCS / "research.md").read_text() + (DOCS / "recipes.md").read_text()
    papers = [name for name, path in BUILT_IN.items() if path.parent.name == "papers"]
    assert [name for name in [*STUDIES, *papers] if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", [README, *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.usefixtures("narrow")
def test_the_examples_run(cli, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data / "train", "images")
    shutil.copy(data / "labels.csv", "labels.csv")
    exec(example("api.md", "python"))
    for words in commands_in(DOCS / "inputs.md", DOCS / "labelling.md", DOCS / "trust.md"):
        assert cli(*words, "--json").json["skipped"] == []
    Path("mine.toml").write_text(example("recipes.md", "toml"))
    assert fewlabel.pretrain("images", "lars", recipe="mine.toml", init=None, steps=2).loss > 0
    assert cli(*example("research.md", "sh").split()[1:], "--json").json["init"] is None
    exec(example("research.md", "python"))
    Path("study.toml").write_text(example("research.md", "toml"))
    study = fewlabel.ablate("study.toml", "images", data / "test", "study", seeds=0, steps=2)
    assert [score.variant for score in study.variants] == ["light", "heavy"]


@pytest.mark.usefixtures("narrow")
def test_the_first_steps_and_the_uses_of_a_model_run(cli, data, dinov2, tmp_path, monkeypatch):
    """With a tiny start and two steps. The page's own tests run `label`, and the demo has one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fewlabel.recipes.settings.DEFAULT_START", str(dinov2))
    monkeypatch.setattr("fewlabel.index.backbones.LARGER_ENCODER", "no/such-model")
    shutil.copytree(data / "train", "images")
    monkeypatch.setattr("fewlabel.commands.export._LEAST_AGREEMENT", 0.5)  # of random weights
    shutil.copytree(data / "test", "new-images")
    shutil.copy(data / "labels.csv", "labels.csv")
    shutil.copy(data / "test" / "down" / "down00.png", "query.jpg")
    pages = [README, *(DOCS / f"{name}.md" for name in ("index", "inspection", "report", "using"))]
    for words in commands_in(*pages):
        if words[0] == "label":
            continue
        short = ["--steps", 2] * (words[0] == "fit" and "--steps" not in words)
        assert cli(*words, *short, "--json").json
    names = {}
    for code in re.findall("```python\n(.*?)```", (DOCS / "using.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["answer"] == fewlabel.predict("run", "query.jpg", precision="float32").labels[0]

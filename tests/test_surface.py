"""docs/api.md and the released surface, against the options that are really declared."""

import ast
import inspect
import json
import pickle
import re
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import pytest
import typer

import fewlabel
from fewlabel import parts
from fewlabel.api.functions import COMMANDS
from fewlabel.cli.main import app

PAGE = (Path(__file__).parent.parent / "docs" / "api.md").read_text()
CLI = typer.main.get_command(app).commands
FUNCTIONS = {name: getattr(fewlabel, name) for name in [*COMMANDS, "load"]} | {
    "Model.predict": fewlabel.Model.predict,
    "Model.predict_proba": fewlabel.Model.predict_proba,
    "Model.embed": fewlabel.Model.embed,
    "FewLabelClassifier": fewlabel.FewLabelClassifier,
}


def table(first_heading):
    """The rows of every table whose first column has this heading."""
    tables = re.findall(rf"^\| {first_heading} \|.*\n\|[-|]+\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    return [re.split(r" *(?<!\\)\| *", row)[1:-1] for rows in tables for row in rows.splitlines()]


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z0-9-]*", text))


def flags_of(command):
    return {flag for each in CLI[command].params for flag in each.opts if flag.startswith("-")}


def parameters_of(function):
    """Each as Python would write it: the positional ones in order, then the keywords."""
    parameters = inspect.signature(function).parameters.values()
    written = {p: str(p.replace(annotation=p.empty)) for p in parameters}
    keywords = [text for p, text in written.items() if p.kind == p.KEYWORD_ONLY]
    return [text for text in written.values() if text not in keywords], sorted(keywords)


def test_each_command_is_listed_with_exactly_its_flags():
    listed = defaultdict(set)
    for usage, _ in table("command"):
        listed[usage.split()[1]] |= flags_in(usage)
    for options, *_, commands in table("option"):
        named = set(re.findall(r"`(\w+)`", commands))
        for command in CLI.keys() - named if commands.startswith("all") else named:
            listed[command] |= flags_in(options)
    assert dict(listed) == {command: flags_of(command) for command in CLI}


def test_each_function_is_listed_with_its_real_parameters_and_result():
    listed = {}
    for call, returns in table("function"):
        text = re.match("`(.*?)`", call)[1].replace(", …", "").replace("*)", ")")
        name, _, rest = text.partition("(")
        arguments = ast.parse(f"def f({rest}: pass").body[0].args
        positional, _, keywords = ast.unparse(arguments).partition("*")
        real, real_keywords = parameters_of(FUNCTIONS[name])
        assert re.findall("[^, ]+", positional) == [each for each in real if each != "self"], name
        assert set(re.findall("[^, ]+", keywords)) <= set(real_keywords), name
        result = inspect.signature(FUNCTIONS[name]).return_annotation
        listed[name] = re.match("`(.*?)`", returns)[1] == getattr(result, "__name__", result)
    assert listed == dict.fromkeys(FUNCTIONS.keys() - {"FewLabelClassifier"}, True)


def test_each_result_is_listed_with_its_fields():
    listed = {name.strip("`"): set(re.findall(r"`(\w+)`", text)) for name, text in table("result")}
    results = {inspect.signature(FUNCTIONS[name]).return_annotation for name in COMMANDS}
    assert listed.keys() == {result.__name__ for result in results}
    for result in results:
        assert {each.name for each in fields(result)} - {"skipped"} <= listed[result.__name__]


def test_every_public_name_is_listed():
    words = set(re.findall(r"`(?:fewlabel\.)?(\w+)[`(]", PAGE))
    assert {*fewlabel.__all__, *parts.__all__} <= words


def test_the_estimator_has_the_defaults_of_fit():
    own, of_fit = (set(parameters_of(FUNCTIONS[name])[1]) for name in ("FewLabelClassifier", "fit"))
    assert own - of_fit == {"out=None"}


def test_a_function_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(fewlabel.embed)) is fewlabel.embed


RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_released_call_still_works(name):
    (positional, keywords), (now, now_keywords) = (
        RELEASED["functions"][name],
        parameters_of(FUNCTIONS[name]),
    )
    assert set(keywords) <= set(now_keywords)
    for before, after in zip(positional, now, strict=True):
        assert after == before or after.startswith(f"{before}=")


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_released_flag_still_exists(command):
    assert set(RELEASED["commands"][command].split()) <= flags_of(command)

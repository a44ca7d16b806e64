"""docs/api.md lists exactly the public names, and everything else is visibly private."""

import dataclasses
import importlib
import inspect
import pkgutil
import re

import fast_trainer as ft
from tests.helpers import ROOT

API = (ROOT / "docs" / "api.md").read_text()
SECTIONS = dict(re.findall(r"(?ms)^## `ft\.(\w+)`$(.*?)(?=^## |\Z)", API))


def test_the_documented_names_are_those_in_all():
    assert sorted(SECTIONS.keys() - set(ft._PACKAGES)) == sorted(ft.__all__) == sorted(ft._HOMES)
    assert all(callable(getattr(ft, name)) for name in ft.__all__)


def test_all_modules_are_private_and_packages_export_what_is_documented():
    for module in pkgutil.walk_packages(ft.__path__, "fast_trainer."):
        if module.ispkg:
            exported = getattr(importlib.import_module(module.name), "__all__", [])
            section = SECTIONS.get(module.name.partition(".")[2], "")
            assert exported == re.findall(r"`(\w+)`", re.sub(r"\(with .*?\)", "", section))
        else:
            assert module.name.rpartition(".")[2].startswith("_"), module.name


def test_every_public_member_and_argument_is_documented():
    for name in set(ft.__all__) - {"TrainConfig", "InputError", "TrainingError"}:
        thing = getattr(ft, name)
        members = [member for member in vars(thing) if not member.startswith("_")]
        callables = [thing, *filter(callable, (getattr(thing, member) for member in members))]
        arguments = [argument for call in callables for argument in inspect.signature(call).parameters]
        for word in {*members, *arguments} - {"self"}:
            assert word.startswith("_") or re.search(rf"\b{word}\b", SECTIONS[name]), f"{name}: {word}"


def test_every_training_option_is_documented():
    manual = (ROOT / "docs" / "training.md").read_text()
    for field in dataclasses.fields(ft.TrainConfig):
        assert re.search(rf"`--(no-)?{field.name.replace('_', '-')}\b", manual), field.name

"""A dataset's damage is found, and replacing or changing a dataset loses nothing silently."""

import argparse
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import fast_trainer as ft
from fast_trainer.cli import _info
from tests.helpers import ROOT, needs_linux, partitioned, random_dataset, write_subgraphs

RELEASED = ROOT / "tests" / "fixtures" / "version-1"


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    with path.open("r+b") as file:
        file.write(content)


@pytest.fixture
def parts(cli, tmp_path):
    (tmp_path / "edges.csv").write_text("source,target,w\n" + "".join(f"n{i},n{i * 3 % 8},{i}\n" for i in range(8)))
    (tmp_path / "nodes.csv").write_text("id,f,y\n" + "".join(f"n{i},{i / 2},{'ab'[i % 2]}\n" for i in range(8)))
    flags = ("--nodes", tmp_path / "nodes.csv", "--label-column", "y", "--weight-column", "w")
    cli("import", tmp_path / "edges.csv", *flags, "--out", tmp_path / "whole")
    partitioned(ft.Dataset.open(tmp_path / "whole"), tmp_path / "parts", 2, strategy="random")
    return tmp_path / "parts"


def test_info_names_the_file_with_a_changed_byte(cli, parts):
    files = sorted(parts.rglob("*.npy"))
    assert len(files) == 13
    for path in files:
        for position in (0, 100, min(128, path.stat().st_size - 2), -1):
            flip(path, position)
            assert f"a change in {path.relative_to(parts)}." in cli.refuses("info", parts)
            flip(path, position)
    cli("info", parts)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nodes", "subgraphs"])
def test_a_change_of_any_byte_in_any_array_is_found(cli, parts, tmp_path, kind):
    if kind == "subgraphs":
        cli("import", write_subgraphs(tmp_path / "source", 10, 5), "--out", parts, "--overwrite")
    for path in parts.rglob("*.npy"):
        for position in range(path.stat().st_size):
            flip(path, position)
            with pytest.raises(ft.InputError, match=f"a change in {path.relative_to(parts)}"):
                _info.run(argparse.Namespace(dataset=parts, json=True))
            flip(path, position)
    cli("info", parts)


def test_info_finds_a_changed_class_name(cli, parts):
    flip(parts / "dataset.json", (parts / "dataset.json").read_bytes().index(b'"b"') + 1)
    assert "a change in dataset.json" in cli.refuses("info", parts)


def test_info_checks_the_parts_that_a_machine_has(cli, parts):
    (parts / "features/00000.npy").unlink()
    assert json.loads(cli("info", parts, "--json"))["absent_parts"] == [0]
    flip(parts / "features/00001.npy", -2)
    assert "features/00001.npy" in cli.refuses("info", parts)


def test_a_copy_does_not_hide_damage_behind_new_checksums(cli, parts, tmp_path):
    flip(parts / "features/00001.npy", -2)
    assert "features/00001.npy" in cli.refuses("partition", parts, "--parts", 2, "--out", tmp_path / "copy")
    dataset = ft.Dataset.open(parts)
    with pytest.raises(ft.InputError, match="features/00001"):
        dataset.save(tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_a_released_dataset_is_checked_by_its_fingerprint(cli, tmp_path):
    folder = shutil.copytree(RELEASED / "parts", tmp_path / "parts")
    cli("info", folder)
    flip(folder / "features/00001.npy", 128)
    assert "fingerprint" in cli.refuses("info", folder)
    (folder / "features/00000.npy").unlink()
    cli("info", folder)
    assert "no checksums" in cli.warnings


@pytest.mark.parametrize("name", ["notes.txt", ".notes", "run/weights.safetensors", "features/mine.npy", "ids"])
def test_overwriting_refuses_a_folder_with_other_files(cli, tmp_path, name):
    folder, dataset = tmp_path / "data", random_dataset(20)
    dataset.save(tmp_path / "source")
    dataset.save(folder)
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("mine")
    for command in (("import", "synthetic:tiny"), ("partition", tmp_path / "source", "--parts", 2)):
        assert name.split("/")[0] in cli.refuses(*command, "--out", folder, "--overwrite")
    with pytest.raises(ft.InputError, match="would delete"):
        dataset.save(folder, overwrite=True)
    assert (folder / name).read_text() == "mine"


def test_a_dataset_with_a_damaged_manifest_can_be_replaced(parts):
    (parts / "dataset.json").write_text("{")
    random_dataset(20).save(parts, overwrite=True)
    assert ft.Dataset.open(parts).num_nodes == 20


@pytest.mark.parametrize("saved", [False, True])
def test_resuming_is_refused_after_shared_features_change(tmp_path, saved):
    x = np.ones((40, 3), np.float32)
    dataset = random_dataset(40, x=x)
    if saved:
        dataset.save(tmp_path / "data")
    options = {"hidden": 4, "fanouts": [2], "device": "cpu", "progress": False}
    ft.Trainer(dataset, None, ft.TrainConfig(epochs=1, **options), tmp_path / "run").fit()
    x[0, 0] = 2
    with pytest.raises(ft.InputError, match="data"):
        ft.Trainer(dataset, None, ft.TrainConfig(epochs=2, **options), tmp_path / "run", resume=True).fit()


def run_after_opening(folder, code):
    start = "import mmap, os, sys, fast_trainer as ft; dataset = ft.Dataset.open(sys.argv[1]); "
    return subprocess.run([sys.executable, "-c", start + code, folder], capture_output=True, text=True, timeout=120)


@needs_linux
@pytest.mark.slow
def test_a_file_that_is_truncated_in_use_is_named(tmp_path):
    random_dataset(2000).save(folder := tmp_path / "my data")
    code = "os.truncate(sys.argv[1] + '/features/00000.npy', 200); list(ft.Loader(dataset, num_threads=2))"
    result = run_after_opening(folder, code)
    assert result.returncode == 2
    assert result.stderr.count(f"{folder}/features/00000.npy was truncated") == 1


@needs_linux
@pytest.mark.slow
def test_a_bus_error_in_another_file_is_left_alone(tmp_path):
    random_dataset(20).save(tmp_path / "data")
    (tmp_path / "other").write_bytes(bytes(100))
    code = "f = open(sys.argv[1] + '/../other', 'r+b'); m = mmap.mmap(f.fileno(), 0); f.truncate(0); m[0]"
    assert run_after_opening(tmp_path / "data", code).returncode == -signal.SIGBUS

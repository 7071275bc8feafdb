"""The commands that run Python: which one they take, and what they say if it lacks a library."""

import os
import sys

import pytest

from tests.harness import set_flags
from tests.hub_server import Hub
from tests.package.environment import SHORT_JOB, pip_install


@pytest.fixture
def prepare(tokenized, tmp_path):
    """The arguments of a `lockstep prepare` that writes d.bin."""
    return ["prepare", "--model", tokenized, "--out", tmp_path / "d", tmp_path / "words.txt"]


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    hub.close()


def test_prepare_uses_the_environments_python(with_extras, prepare, tmp_path):
    with_extras.run("lockstep", *prepare)
    assert (tmp_path / "d.bin").stat().st_size > 0


def test_a_hub_model_trains_and_goes_to_tensorboard(with_extras, hub, case, tmp_path):
    hub.publish("owner/tiny", {file.name: file.read_bytes() for file in (case / "model").iterdir()})
    train = ["train", case / "job.json", "--run-dir", tmp_path / "run"]
    settings = set_flags(["model.from=owner/tiny", "device=cpu"])
    with_extras.run(
        "lockstep", *train, *settings, HF_ENDPOINT=hub.url, HF_HUB_DISABLE_TELEMETRY="1"
    )
    with_extras.run("lockstep", "history", tmp_path / "run", "--tensorboard", tmp_path / "board")
    assert list((tmp_path / "board").glob("events.out.tfevents.*"))


def test_prepare_works_after_pip_install_user(wheel, with_extras, prepare, tmp_path):
    # Only a Python outside a virtual environment reads the user's site-packages.
    base = {"PYTHONUSERBASE": str(tmp_path / "user")}
    pip_install(sys.executable, "--no-index", "--user", wheel, env=os.environ | base)
    (site_packages,) = (tmp_path / "user").glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").symlink_to(with_extras.site_packages / "borrowed.pth")
    with_extras.run(tmp_path / "user/bin/lockstep", *prepare, **base)
    assert (tmp_path / "d.bin").stat().st_size > 0


def test_a_plain_install_says_what_to_install(plain, prepare, tmp_path):
    said = plain.run("lockstep", *prepare, expect=2).stderr
    assert f"tokenizing needs the libraries of lockstep-train[prepare]. Run `{plain.python}" in said
    assert "'transformers>=5.27'" in said
    plain.run("lockstep", "train", plain.demo, "--run-dir", tmp_path / "run", *SHORT_JOB)
    board = ["history", tmp_path / "run", "--tensorboard", tmp_path / "board"]
    assert "pip install tensorboardx`" in plain.run("lockstep", *board, expect=2).stderr.lower()


def test_an_old_transformers_is_named_and_lockstep_python_gets_around_it(
    with_extras, prepare, tmp_path
):
    record = tmp_path / "old/transformers-4.57.1.dist-info/METADATA"
    record.parent.mkdir(parents=True)
    record.write_text("Name: transformers\nVersion: 4.57.1\n")
    (tmp_path / "old/tokenizers.py").write_text("raise SystemExit(9)")
    old = {"PYTHONPATH": tmp_path / "old"}
    said = with_extras.run("lockstep", *prepare, expect=2, **old).stderr
    assert "pip install 'transformers>=5.27'`" in said
    with_extras.run("lockstep", *prepare, LOCKSTEP_PYTHON=os.environ["LOCKSTEP_PYTHON"], **old)

"""`python -m lockstep.download`, against a hub that the test serves on this machine."""

import json
import os
import resource
import shutil
import subprocess

import pytest

from tests.harness import PROGRAMS, REFERENCE, free_address, lockstep
from tests.hub_server import Hub

NAME = "owner/model"
NEITHER = f"lockstep: {NAME}: is neither a folder nor a model that could be fetched: "
INDEX = "model.safetensors.index.json"


def files(*names, version=1):
    return {name: f"version {version} of {name}".encode() for name in names}


def index_of(*shards):
    weight_map = {f"tensor{number}": shard for number, shard in enumerate(shards)}
    return {INDEX: json.dumps({"weight_map": weight_map}).encode()}


MODEL = files("config.json", "model.safetensors", "tokenizer.json")


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    hub.close()


@pytest.fixture
def link(tmp_path):
    return tmp_path / "run/model"


@pytest.fixture
def download(hub, link, tmp_path):
    """Returns what the program printed. Its environment has no other hub, token or proxy."""

    def run(name=NAME, expect=0, preexec_fn=None, **variables):
        environment = {
            "PYTHONPATH": PROGRAMS.parent / "python/package",
            "HOME": tmp_path,
            "HF_HOME": tmp_path / "cache",
            "HF_ENDPOINT": hub.url,
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        done = subprocess.run(
            [os.environ["LOCKSTEP_PYTHON"], "-B", "-m", "lockstep.download", name, link],
            env=environment | variables,
            preexec_fn=preexec_fn,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == expect, done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr

    return run


def contents(folder):
    paths = [path for path in folder.resolve().rglob("*") if path.is_file()]
    return {str(path.relative_to(folder.resolve())): path.read_bytes() for path in paths}


def test_only_what_training_and_export_need_is_fetched(hub, download, link, tmp_path):
    needed = MODEL | files(
        "generation_config.json",
        "tokenizer_config.json",
        "tokenizer.model",
        "special_tokens_map.json",
        "vocab.json",
        "merges.txt",
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
    )
    unneeded = files(
        "pytorch_model.bin",
        "consolidated.safetensors",
        "trainer_state.json",
        "onnx/model.onnx",
        "onnx/config.json",
        "original/tokenizer.model",
        "original/model.safetensors",
    )
    revision = hub.publish(NAME, needed | unneeded)
    assert f"downloading {NAME}" in download()
    assert sorted(hub.files_sent) == sorted(needed)
    assert contents(link) == needed
    assert link.readlink() == tmp_path / "cache/hub/models--owner--model/snapshots" / revision
    assert list(link.parent.iterdir()) == [link]


@pytest.mark.parametrize(
    ("weights", "duplicates"),
    [
        (
            files("a.safetensors", "b.safetensors") | index_of("a.safetensors", "b.safetensors"),
            files("consolidated.safetensors", "pytorch_model.bin.index.json"),
        ),
        (files("a.safetensors", "b.safetensors"), files("fp16/a.safetensors")),
        (
            files("model.safetensors", "adapter_config.json", "adapter_model.safetensors"),
            files("adapter_model.bin"),
        ),
    ],
    ids=["index", "no index", "adapter"],
)
def test_weights_are_fetched_once(hub, download, link, weights, duplicates):
    hub.publish(NAME, files("config.json") | weights | duplicates)
    download()
    assert contents(link) == files("config.json") | weights


def test_a_whole_link_needs_no_hub_and_no_hf_home(hub, download, link, tmp_path):
    hub.publish(NAME, MODEL)
    download()
    hub.publish(NAME, files(*MODEL, version=2))
    hub.requests.clear()
    assert download() == ""
    assert download(HF_HOME=tmp_path / "elsewhere") == ""
    assert hub.requests == []
    assert contents(link) == MODEL


@pytest.mark.parametrize("lost", ["cache", "weights", "tokenizer"])
def test_the_link_pins_the_revision_of_what_is_fetched_again(hub, download, link, tmp_path, lost):
    hub.publish(NAME, MODEL)
    download()
    hub.publish(NAME, files(*MODEL, version=2))
    if lost == "cache":
        shutil.rmtree(tmp_path / "cache")
    elif lost == "weights":
        (link / "model.safetensors").resolve().unlink()
    else:
        (link / "tokenizer.json").unlink()
    download()
    assert contents(link) == MODEL
    link.unlink()
    download()
    assert contents(link) == files(*MODEL, version=2)


def test_a_revision_that_is_gone_is_not_replaced_by_another(hub, download, link, tmp_path):
    revision = hub.publish(NAME, MODEL)
    download()
    shutil.rmtree(tmp_path / "cache")
    hub.models.clear()
    hub.publish(NAME, files(*MODEL, version=2))
    assert "no longer has the revision that this run began with" in download(expect=2)
    assert link.readlink().name == revision


def test_a_link_to_another_model_is_refused_and_kept(hub, download, link):
    hub.publish(NAME, MODEL)
    hub.publish("owner/other", files(*MODEL, version=2))
    download()
    assert "holds another model than owner/other" in download("owner/other", expect=2)
    assert contents(link) == MODEL


@pytest.mark.parametrize("has_listing", [True, False])
def test_offline_the_cache_serves(hub, download, link, has_listing):
    hub.publish(NAME, MODEL)
    download()
    if not has_listing:  # As in the cache of an older client.
        shutil.rmtree(link.resolve().parents[1] / "trees")
    link.unlink()
    hub.requests.clear()
    download(HF_HUB_OFFLINE="1")
    assert hub.requests == []
    assert contents(link) == MODEL


def test_offline_a_model_that_is_not_whole_in_the_cache_is_refused(hub, download, link):
    hub.publish(NAME, MODEL)
    assert f"{NEITHER}HF_HUB_OFFLINE is set" in download(expect=2, HF_HUB_OFFLINE="1")
    assert hub.requests == []
    download()
    (link / "model.safetensors").unlink()
    link.unlink()
    assert f"{NEITHER}HF_HUB_OFFLINE is set" in download(expect=2, HF_HUB_OFFLINE="1")
    assert not link.is_symlink()


def test_a_gated_model_needs_its_token(hub, download, link):
    hub.publish(NAME, MODEL)
    hub.models[NAME].token = "hf_secret"
    assert f"{NEITHER}it is gated. Ask for access at {hub.url}/{NAME}" in download(expect=2)
    assert "hf_wrong" not in download(expect=2, HF_TOKEN="hf_wrong")
    assert not link.is_symlink()
    download(HF_TOKEN="hf_secret")
    assert contents(link) == MODEL


@pytest.mark.parametrize(
    ("published", "why"),
    [
        (None, "has no such model. Correct the path or the name, or set HF_TOKEN"),
        (files("config.json", "pytorch_model.bin"), "it has no weights in safetensors files"),
        (files("model.gguf"), "it has no config.json"),
        (files("config.json", INDEX), f"its {INDEX} does not list the weights"),
        (files("config.json") | index_of("a.safetensors"), "a.safetensors is missing"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(hub, download, link, published, why):
    if published:
        hub.publish(NAME, published)
    message = download(expect=2)
    assert NEITHER in message
    assert why in message
    assert set(hub.files_sent) <= {"config.json", INDEX}
    assert not link.is_symlink()


def test_a_path_that_is_no_name_is_refused_without_asking(hub, download):
    assert "a name on the hub is OWNER/MODEL" in download("models/owner/model", expect=2)
    assert hub.requests == []


def test_a_hub_that_does_not_answer_may_answer_later(download):
    closed = f"http://{free_address()}"
    assert f"{NEITHER}the download from {closed} failed" in download(expect=1, HF_ENDPOINT=closed)


def test_a_model_larger_than_the_disk_is_not_begun(hub, download):
    hub.publish(NAME, MODEL)
    hub.models[NAME].claimed_sizes["model.safetensors"] = 10**18
    message = download(expect=1)
    assert f"{NEITHER}it needs 1000000000.00 GB" in message
    assert "set HF_HOME" in message
    assert hub.files_sent == ["config.json"]


def test_a_write_that_fails_leaves_no_link_and_the_next_try_goes_on(hub, download, link):
    model = MODEL | {"model.safetensors": bytes(100_000)}
    hub.publish(NAME, model)

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert "File too large. Free some space" in download(expect=1, preexec_fn=limit_files)
    assert not link.is_symlink()
    download()
    assert contents(link) == model
    assert hub.files_sent.count("tokenizer.json") == 1


def test_train_takes_a_hub_name_and_its_run_stays_at_that_revision(hub, run, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    for variable, value in {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "cache"}.items():
        monkeypatch.setenv(variable, str(value))
    model = {file.name: file.read_bytes() for file in (REFERENCE / "gpt2/model").iterdir()}
    hub.publish(NAME, model)
    run.train(f"model.from={NAME}", "steps=1")
    hub.publish(NAME, model | files("model.safetensors", version=2))
    run.train(f"model.from={NAME}", "steps=2")
    expected = json.loads((REFERENCE / "gpt2/expected.jsonl").read_text().splitlines()[1])
    assert run.history()[1]["loss"] == pytest.approx(expected["loss"], rel=1e-5)

    said = lockstep(
        "eval", run.job, "--set=model.from=owner/typo", "--set=data.validation=a", expect=2
    )
    assert "owner/typo: is neither a folder nor a model" in said.stderr

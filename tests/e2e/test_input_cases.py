"""The cases in tests/inputs that concern a run. The values are transformers'."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.harness import Run, lockstep, set_flags
from tests.rows import evaluate

INPUTS = Path(__file__).parent.parent / "inputs"


@pytest.fixture
def copy_of(tmp_path):
    """Copies a case, and returns its folder and a run of its job."""

    def copy(name):
        folder = shutil.copytree(INPUTS / name, tmp_path / name)
        return folder, Run(tmp_path / "run", folder / "job.yaml")

    return copy


def refusal(run, *settings):
    return run.train(*settings, expect=2).result.stderr


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_run_with_no_update_is_not_done(copy_of):
    _, run = copy_of("every-step-skipped-exit-0")
    assert "masked.mask masks them all" in refusal(run, "data.train=masked.bin")
    assert "all 20 steps were skipped" in run.train("precision=fp16", expect=3).result.stderr


def test_the_toy_learns_each_row_as_it_stands_alone(copy_of):
    _, run = copy_of("rows-cut-from-prompts")
    run.train()
    # One sample holds only one of these rows. A mean so low leaves no token with a wrong answer.
    alone = evaluate(run.job, "data.sequence_length=14", flags=["--run-dir", run.folder])
    assert alone["tokens"] == 232
    assert alone["loss"] * alone["tokens"] < np.log(2)


def test_the_export_stops_at_the_end_token_that_was_trained(copy_of):
    _, run = copy_of("export-never-stops")
    export = run.train("steps=1").export()
    for name in ("config.json", "generation_config.json"):
        assert json.loads((export / name).read_text())["eos_token_id"] == [2, 1]


def test_the_tokenizer_is_tied_to_the_run(copy_of, tmp_path):
    folder, run = copy_of("export-takes-changed-tokenizer")
    model = folder / "model"
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    (model / "chat_template.jinja").write_text("{{ messages }}")
    files = [file for file in model.rglob("*.*") if file.name != "config.json"]
    began_with = {file.relative_to(model): file.read_bytes() for file in files}
    run.train()
    shutil.copyfile(folder / "other/tokenizer.json", model / "tokenizer.json")
    assert f"{model}: is not the tokenizer that the run began with" in refusal(run, "steps=3")

    fork = Run(tmp_path / "fork")
    lockstep("fork", run.folder, fork.folder)
    for export in (run.export(), fork.export()):
        assert {name: (export / name).read_bytes() for name in began_with} == began_with

    checkpoint = shutil.copytree(run.checkpoints()[-1], tmp_path / "checkpoint")
    said = lockstep("export", checkpoint, tmp_path / "alone").stderr
    assert "tokenizer.json has gone or has changed since the run began" in said
    assert not (tmp_path / "alone/tokenizer.json").exists()


def test_the_tokenizer_is_tied_to_a_prepared_dataset(copy_of):
    folder, run = copy_of("export-takes-changed-tokenizer")
    shutil.copy(folder / "model/tokenizer_config.json", folder / "other")
    lockstep("prepare", folder / "a.txt", "--model", folder / "other", "--out", folder / "d")
    assert "d.bin, which was prepared with another tokenizer" in refusal(run, "data.train=d")
    export = run.train("data.train=d", "data.tokenizer=other").export()
    assert (export / "tokenizer.json").read_text() == (folder / "other/tokenizer.json").read_text()


def test_a_tokenizer_without_a_tokenizer_json_is_tied_too(copy_of):
    folder, run = copy_of("export-takes-changed-tokenizer")
    model = folder / "model"
    bpe = json.loads((model / "tokenizer.json").read_text())["model"]
    (model / "tokenizer.json").unlink()
    (model / "vocab.json").write_text(json.dumps(bpe["vocab"]))
    (model / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in bpe["merges"]))
    edit_json(model / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    lockstep("prepare", folder / "a.txt", "--model", model, "--out", folder / "d")
    run.train("data.train=d", "data.validation=null")
    (model / "merges.txt").write_text("")
    assert "prepared with another tokenizer" in refusal(run, "data.train=d", "data.validation=null")


def test_errors_name_the_users_file(copy_of):
    folder, run = copy_of("messages-name-the-cache-file")
    said = refusal(run, "data.train=tool.txt")
    assert f"{folder}/tool.txt: token 0 is 280" in said
    assert "The tokenizer has 281 tokens, and vocab_size is 280" in said
    run.train()
    (folder / "a.txt").write_text((folder / "a.txt").read_text() + "more\n")
    assert f"{folder}/a.txt: is not the file that the run began with" in refusal(run, "steps=3")


def test_weights_without_a_tokenizer_do_not_get_bytes_unsaid(copy_of, tmp_path):
    folder, run = copy_of("weights-without-tokenizer")
    assert "notice: text is read as bytes" in run.train().result.stderr
    result = evaluate(run.job, "data.tokenizer=tokenizer-files")
    assert (result["loss"], result["tokens"]) == (pytest.approx(6.5480, abs=5e-5), 192)

    (folder / "model/model.safetensors").unlink()
    edit_json(folder / "model/config.json", vocab_size=4096)
    large = Run(tmp_path / "large", run.job).train("data.tokenizer=bytes").export()
    run = Run(tmp_path / "next", run.job)
    assert "has weights for 4096 tokens and no tokenizer" in refusal(run, f"model.from={large}")
    run.train(f"model.from={large}", "data.tokenizer=bytes")

    (folder / "model/tokenizer.json").symlink_to("nowhere")
    assert "tokenizer.json" in lockstep("eval", run.job, expect=2).stderr


@pytest.mark.parametrize("kind", ["uint32", "int64"])
def test_wide_tokens_are_refused_until_their_type_is_given(copy_of, kind):
    _, run = copy_of("wide-tokens-in-bare-bin")
    data = f"data.validation={kind}.bin"
    said = lockstep("eval", run.job, *set_flags([data]), expect=2).stderr
    assert f"set data.token_type to {kind}" in said
    result = evaluate(run.job, data, f"data.token_type={kind}")
    assert (result["loss"], result["tokens"]) == (pytest.approx(6.5480, abs=5e-5), 192)


@pytest.mark.parametrize(
    ("name", "contents", "complaint"),
    [
        ("a.bin", b"LITPKDS\1" + bytes(range(1, 99)), "lit-gpt's packed format"),
        ("a.bin", b"\x93NUMPY\1\0" + bytes(100), "is a NumPy array"),
        ("a.bin", b"It was a dark and stormy night.\n" * 9, "holds text"),
        ("a.bin", np.uint32([70000, 300, 5] * 30).tobytes(), "look like uint32"),
        ("a.CSV", b"a,b\n" * 99, "holds a table"),
        ("a.txt", b"\xef\xbb\xbfPrompt\tcompletion\r\n" + b"a\tb\n" * 99, "holds a table"),
        ("a.jsonl.00", b'\n{"text": "a"}\n' * 99, "holds rows of JSON"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
    ],
    ids=range(8),
)
def test_other_things_do_not_pass_for_tokens_or_text(run, tmp_path, name, contents, complaint):
    (tmp_path / name).write_bytes(contents)
    said = refusal(run, f"data.train={tmp_path / name}")
    assert f"{tmp_path / name}: " in said
    assert complaint in said

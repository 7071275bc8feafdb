import json
import shutil
import subprocess

import pytest

pytest.register_assert_rewrite("tests.harness")

from tests.harness import PROGRAMS, REFERENCE, Run  # noqa: E402


@pytest.fixture
def run(tmp_path):
    """A run of the gpt2 case, not yet started."""
    return Run(tmp_path / "run")


@pytest.fixture
def case(tmp_path):
    """A copy of the gpt2 case, to change."""
    shutil.copy(REFERENCE / "words.txt", tmp_path)
    return shutil.copytree(REFERENCE / "gpt2", tmp_path / "case")


@pytest.fixture
def tokenized(case):
    """The case's model, with a tokenizer: each byte, then <s> 256, </s> 257 and "ab" 258."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    vocabulary |= {"<s>": 256, "</s>": 257, "ab": 258}
    for letter in "ab":
        vocabulary[letter] = vocabulary.pop(f"<0x{ord(letter):02X}>")
    opening = [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    tokenizer = {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["a b"], "byte_fallback": True},
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": opening,
            "pair": opening,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}},
        },
    }
    (case / "model/tokenizer.json").write_text(json.dumps(tokenizer))
    (case / "model/tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return case / "model"


@pytest.fixture
def spawn():
    """Starts a program in a process group of its own. None outlives the test.

    A bare name is one of ours.
    """
    started = []

    def start(program, *arguments, **options):
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True} | options
        started.append(
            subprocess.Popen([PROGRAMS / program, *arguments], process_group=0, **options)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()

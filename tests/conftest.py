import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.harness", "tests.faults")

from tests.faults.fixtures import endless, network, start  # noqa: E402, F401
from tests.harness import PROGRAMS, REFERENCE, Run  # noqa: E402


def pytest_configure(config):
    """Fails a test that opens a file which `./dev test` does not count among the tests' inputs.

    An edit to such a file would not rerun the test, so an earlier pass could hide a failure.
    """
    if listing := os.environ.get("LOCKSTEP_UNREAD_FILES"):
        unread = {str(config.rootpath / name) for name in Path(listing).read_text().splitlines()}

        def refuse_unread(event, arguments):
            if event == "open" and os.path.abspath(str(arguments[0])) in unread:
                pytest.fail(f"to read {arguments[0]}, take it out of unread_files in tools/test.sh")

        sys.addaudithook(refuse_unread)


@pytest.fixture
def run(tmp_path):
    """A run of the gpt2 case, not yet started."""
    return Run(tmp_path / "run")


@pytest.fixture
def case(tmp_path):
    """A copy of the gpt2 reference case that a test may change."""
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

    A name without a folder is one of Lockstep's built programs.
    """
    started = []

    def launch(program, *arguments, **options):
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True} | options
        started.append(
            subprocess.Popen([PROGRAMS / program, *arguments], process_group=0, **options)
        )
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.communicate()

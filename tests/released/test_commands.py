"""A release's commands still take its flags and its variables of the environment."""

import os
import re
import subprocess

import pytest

from tests.harness import PROGRAMS, REFERENCE, free_address, lockstep
from tests.released.release import RELEASES, read_yaml

COMMANDS = [
    pytest.param(command, usage, id=f"{release.name}-{command}")
    for release in RELEASES
    for command, usage in read_yaml(release / "commands.yaml").items()
]
VARIABLES = [
    pytest.param(*one.values, variable, id=f"{one.id}-{variable}")
    for one in COMMANDS
    for variable in one.values[1].get("variables", {})
]
# The labels are enough for a file to pass as a certificate or a key until it is used.
PEM = (
    "-----BEGIN CERTIFICATE-----\n-----END CERTIFICATE-----\n"
    "-----BEGIN PRIVATE KEY-----\n-----END PRIVATE KEY-----\n"
)


def start(command, *arguments, folder, variables=None):
    program, *verb = command.split()
    return subprocess.run(
        [PROGRAMS / program, *verb, *arguments],
        cwd=folder,
        env={"LOCKSTEP_COORDINATOR": free_address()} | (variables or {}),
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def names(flag, text):
    return re.search(rf"(?<![\w-]){flag}(?![\w-])", text)


@pytest.mark.parametrize(("command", "usage"), COMMANDS)
def test_every_flag_is_in_the_help_and_is_parsed(command, usage, tmp_path):
    helped = start(command, "--help", folder=tmp_path)
    assert helped.returncode == 0
    groups = [one if isinstance(one, list) else [one] for one in usage["flags"]]
    for sample in (sample for group in groups for sample in group):
        flag, _, value = sample.partition("=")
        assert names(flag, helped.stdout), flag
        required = [word for word in usage.get("required", []) if not word.startswith(flag + "=")]
        # A last, unknown flag stops the command before it acts. It is the only complaint if the
        # flag before it is known, and takes a value exactly when it used to.
        for spelling in [[sample], [flag, value]] if value else [[flag]]:
            refused = start(command, *required, *spelling, "--unheard-of", folder=tmp_path)
            complaint = refused.stderr.partition("\n")[0]
            assert refused.returncode == 2, spelling
            assert "--unheard-of" in complaint, spelling
            assert not names(flag, complaint), spelling


@pytest.mark.parametrize(("command", "usage", "variable"), VARIABLES)
def test_a_variable_stands_in_for_its_flag(command, usage, variable, tmp_path):
    """The variable names something that is not there, so a command that reads it says so."""
    flag = usage["variables"][variable]
    (tmp_path / "pem").write_text(PEM)
    absent = free_address() if flag == "--coordinator" else str(tmp_path / "pem/absent")
    tls = ["--tls-ca", "--tls-cert", "--tls-key"]
    others = [f"{other}=pem" for other in tls if flag in tls and other != flag]
    arguments = [*usage.get("required", []), *others]
    done = start(command, *arguments, folder=tmp_path, variables={variable: absent})
    # `doctor` names this check, which it makes only on request, and not the folder.
    assert ("checkpoint-dir" if flag == "--checkpoint-dir" else absent) in done.stdout + done.stderr
    assert (
        done.returncode
        == start(command, *arguments, f"{flag}={absent}", folder=tmp_path).returncode
    )


def test_lockstep_python_names_the_python_that_prepares_text(tokenized, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ntouch "$0.ran"\nexec "{os.environ["LOCKSTEP_PYTHON"]}" "$@"\n')
    python.chmod(0o755)
    arguments = [REFERENCE / "words.txt", "--model", tokenized, "--out", tmp_path / "tokens"]
    lockstep("prepare", *arguments, env=os.environ | {"LOCKSTEP_PYTHON": str(python)})
    assert (tmp_path / "python.ran").exists()

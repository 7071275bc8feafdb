"""The releases that today's code must stay compatible with. Each is a folder beside this file."""

from pathlib import Path

import yaml

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/run.yaml"))


def read_yaml(file):
    return yaml.safe_load(file.read_text())


def missing_lines(file, found):
    """The lines of a release's list that are not among those found today."""
    return sorted(set(file.read_text().splitlines()) - set(found))

"""A release's job keys, JSON fields, metrics and proto definitions all still exist."""

from tests.harness import REFERENCE, lockstep, set_flags
from tests.released.listing import Tour, proto_lines
from tests.released.release import missing_lines, read_yaml

PATH_KEYS = {"model.from", "data.train", "data.validation"}


def flatten(value, path=""):
    """Each value of a job, with its dotted key. A list's key is repeated for each item."""
    if isinstance(value, dict):
        return [pair for key in value for pair in flatten(value[key], f"{path}.{key}".lstrip("."))]
    if isinstance(value, list):
        return [pair for item in value for pair in flatten(item, path)]
    return [(path, value)]


def same_value(written, stored):
    """A manifest spells a named value as its enum does, and a 64-bit integer as a string."""
    return stored in (written, str(written)) or str(stored).endswith(f"_{written}".upper())


def test_every_job_key_json_field_and_metric_is_in_a_live_run(release, tmp_path):
    tour = Tour(release / "job.yaml", tmp_path)
    assert not missing_lines(release / "json_fields.txt", tour.json_fields)
    assert not missing_lines(release / "metrics.txt", tour.metrics)

    stored = flatten(tour.spec)
    for key, value in flatten(read_yaml(release / "job.yaml")):
        if key in PATH_KEYS:
            value = str((release / value).resolve())
        elif key == "checkpoint.dir":
            value = str(tmp_path / "checkpoints")
        found = [one for its_key, one in stored if its_key == key]
        assert any(same_value(value, one) for one in found), f"{key} is {found}, not {value}"


def test_every_named_value_of_the_job_is_accepted(release):
    plan = ["plan", REFERENCE / "gpt2/job.json", *set_flags(["precision=fp16", "parallel.data=2"])]
    for key, words in read_yaml(release / "job_words.yaml").items():
        for word in words:
            lockstep(*plan, "--set", f"{key}={word}")
        assert key in lockstep(*plan, "--set", f"{key}=unheard-of", expect=2).stderr


def test_every_proto_definition_keeps_its_name_number_and_type(release):
    assert not missing_lines(release / "proto.txt", proto_lines())

import os

import pytest

from tests.faults.job import assert_undisturbed
from tests.faults.storm import Storm


@pytest.fixture
def rage(start, network, tmp_path):
    def rage(*settings):
        seed = int(os.environ.get("LOCKSTEP_CHAOS_SEED", "1"))
        storm = Storm(start, network, tmp_path, seed, settings)
        storm.rage(int(os.environ["LOCKSTEP_CHAOS_FAULTS"]))
        print(storm.report())

    return rage


@pytest.mark.parametrize(("zero", "heals"), [(1, False), (0, True)], ids=["one-copy", "two-copies"])
def test_a_run_keeps_its_bits_through_a_storm_of_faults(rage, endless, zero, heals):
    layout = f"parallel.zero={zero}"
    rage(layout)
    assert_undisturbed(endless, layout)

    healed = any("healed from" in event["message"] for event in endless.events("recovery"))
    assert healed == heals, "a layout with two copies heals, given a few dozen faults"


def test_a_run_that_resizes_in_a_storm_keeps_every_recorded_step(rage, endless):
    """Rounding soon parts it from an undisturbed run, so it is held to its own record instead."""
    rage("parallel={data: 3, zero: 0, min_data: 1}", "batch.global=6", "faults.shrink_after=50ms")

    assert endless.events("resize"), "the run resizes, given a few dozen faults"
    for kind in ("mismatch", "audit_failed", "heal_failed", "checkpoint_damaged"):
        assert not endless.events(kind)

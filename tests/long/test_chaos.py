import os

from tests.faults.job import assert_undisturbed
from tests.faults.storm import Storm


def test_a_run_keeps_its_bits_through_a_storm_of_faults(start, network, endless, tmp_path):
    storm = Storm(start, network, tmp_path, seed=int(os.environ.get("LOCKSTEP_CHAOS_SEED", "1")))
    storm.rage(int(os.environ["LOCKSTEP_CHAOS_FAULTS"]))
    print(storm.report())
    assert_undisturbed(endless)

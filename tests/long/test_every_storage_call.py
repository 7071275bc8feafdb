import pytest

from tests.faults.every_call import MODES, PROCESSES, Scenario


@pytest.mark.parametrize("process", PROCESSES)
@pytest.mark.parametrize("mode", MODES)
def test_no_single_storage_fault_changes_a_bit(tmp_path, process, mode):
    scenario = Scenario(tmp_path)
    calls = range(1, scenario.calls[process] + 1)
    struck = sum(scenario.suffer(process, call, mode) for call in calls)
    print(f"{process}, {mode}: {struck} of {len(calls)} calls were struck")
    assert struck > len(calls) / 2

import sys
from pathlib import Path

import pytest

from tests.harness import free_address

sys.path.insert(0, str(Path(__file__).parents[2] / "python"))


def pytest_configure(config):
    # The only other threads are pytest's own, which the forked ranks never touch.
    config.addinivalue_line("filterwarnings", "ignore:.*use of fork.*:DeprecationWarning")


@pytest.fixture
def coordinator(run, spawn):
    """Starts a coordinator on its own for `run`, always on `run.address`."""
    run.address = free_address()
    job = run.folder.with_name("job.yaml")

    def start(workers):
        job.write_text(f"workload: external\nworkers: {workers}\n")
        where = ["--listen", run.address, "--metrics-listen", "127.0.0.1:0", "--lock-timeout=10s"]
        return spawn("lockstep-coordinator", "--job", job, "--run-dir", run.folder, *where)

    return start

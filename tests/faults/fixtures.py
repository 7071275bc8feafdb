import pytest

from tests.faults.cluster import Cluster
from tests.faults.hosts import Network, why_there_are_no_hosts
from tests.faults.job import endless_run


@pytest.fixture
def endless(tmp_path):
    return endless_run(tmp_path)


@pytest.fixture
def network():
    if reason := why_there_are_no_hosts():
        pytest.skip(reason)
    network = Network()
    yield network
    network.close()


@pytest.fixture
def start(endless):
    """Starts the endless run's coordinator, and a worker on each of `hosts`. None is this one."""
    clusters = []

    def start(*settings, hosts=(None, None), **options):
        clusters.append(Cluster(endless, *settings, **options))
        for host in hosts:
            clusters[-1].add_worker(host)
        return clusters[-1]

    yield start
    for cluster in clusters:
        cluster.close()

"""Workers that reach the coordinator, but not each other."""

import pytest

from tests.faults.job import assert_undisturbed


# Ranks go by the names of their hosts, so the host that is cut off is tried in both places.
@pytest.mark.parametrize("name", ["a", "z"])
def test_the_host_that_is_cut_off_is_the_one_replaced(start, network, endless, name):
    healthy, standby, island = network.add("m"), network.add("n"), network.add(name)
    cluster = start(network=network, hosts=[healthy, island])
    cluster.advance(10)
    cluster.add_worker(standby)
    cluster.wait_for(lambda: len(endless.events("join")) == 3)
    with network.cut(island, healthy, standby):
        cluster.wait_for(lambda: endless.events("recovery"))
        cluster.advance(30)
        cluster.stop()
    assert cluster.lost_hosts() == [name]
    assert endless.recoveries()[0][0] == "host_cut_off"
    assert_undisturbed(endless)


def test_a_link_that_loses_only_full_packets_is_a_cut_too(start, network, endless):
    healthy, standby, island = (network.add(name) for name in "mnz")
    cluster = start(network=network, hosts=[healthy, island])
    cluster.advance(10)
    cluster.add_worker(standby)
    cluster.wait_for(lambda: len(endless.events("join")) == 3)
    with network.wrong_mtu(island):
        cluster.wait_for(endless.recoveries)
    assert cluster.lost_hosts() == ["z"]
    assert endless.recoveries()[0][0] == "host_cut_off"


def test_status_names_hosts_that_cannot_reach_each_other(start, network, endless):
    a, b = network.add("a"), network.add("b")
    cluster = start(network=network, hosts=[a, b])
    cluster.advance(10)
    with network.cut(a, b):
        cluster.wait_for(lambda: endless.events("partition"))
        status = cluster.ask("status")
    assert status["state"] == "waiting"
    assert f"a ({a.address})" in status["detail"]
    assert f"b ({b.address})" in status["detail"]
    assert status["next"].startswith("Mend the network")
    cluster.advance(10)
    cluster.stop()
    assert cluster.lost_hosts() == []


def test_a_worker_that_offers_its_peers_loopback_is_told_to_use_address(start, network, endless):
    cluster = start(network=network, hosts=[network.add("b")])
    cluster.add_worker(network.hub, flags=["--coordinator", f"127.0.0.1:{cluster.port}"])
    cluster.wait_for(lambda: "--address" in cluster.coordinator.said())
    assert endless.events("partition")[0]["message"].startswith("host hub (127.0.0.1) is cut off")

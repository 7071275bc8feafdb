"""Hosts as Linux namespaces. They change nothing outside themselves, and end with the test."""

import contextlib
import functools
import shutil
import subprocess
import sys

from tests.harness import program_of, wait_until

NAMESPACES = ["--mount", "--uts", "--net"]


@functools.cache
def why_there_are_no_hosts():
    if not all(shutil.which(program) for program in ("unshare", "nsenter", "ip", "mount")):
        return "needs util-linux and iproute2, to make several hosts"
    bridge = ["unshare", *NAMESPACES, "ip", "link", "add", "name", "switch", "type", "bridge"]
    if subprocess.run(bridge, capture_output=True, check=False).returncode != 0:
        return "needs root, to make several hosts out of namespaces"
    return None


class Host:
    """A name, mounts and a network of its own."""

    def __init__(self, name, address):
        self.name = name
        self.address = address
        self.keeper = subprocess.Popen(["unshare", *NAMESPACES, "cat"], stdin=subprocess.PIPE)
        wait_until(lambda: program_of(self.keeper.pid) not in ("unshare", program_of("self")))
        self.enter = ["nsenter", "--target", str(self.keeper.pid), *NAMESPACES]
        rename = f"import socket; socket.sethostname({name.encode('latin-1')!r})"
        self.do(sys.executable, "-c", rename)
        self.do("ip", "link", "set", "lo", "up")

    def do(self, *command):
        subprocess.run([*self.enter, *map(str, command)], check=True)

    @contextlib.contextmanager
    def without(self, folder):
        """The folder is empty here meanwhile, as when its mount has fallen away."""
        self.do("mount", "--types", "tmpfs", "empty", folder)
        yield
        self.do("umount", "--lazy", folder)

    def make_read_only(self, folder):
        self.do("mount", "--bind", "--options", "ro", folder, folder)

    def keep_writes_local(self, folder, scratch):
        """This host still sees what others write there."""
        scratch.mkdir()
        self.do("mount", "--types", "tmpfs", "local", scratch)
        self.do("mkdir", scratch / "upper", scratch / "work")
        layers = f"lowerdir={folder},upperdir={scratch}/upper,workdir={scratch}/work"
        self.do("mount", "--types", "overlay", "--options", layers, "local", folder)


class Network:
    """Hosts on one switch, which is the coordinator's host."""

    def __init__(self):
        self.hub = Host("hub", "192.168.77.1")
        self.hosts = [self.hub]
        self.hub.do("ip", "link", "add", "name", "wire", "type", "bridge")
        self.hub.do("ip", "link", "set", "wire", "address", "02:00:00:00:00:01")
        self.switch_on(self.hub)

    def add(self, name):
        host = Host(name, f"192.168.77.{len(self.hosts) + 1}")
        self.hosts.append(host)
        port = f"port{len(self.hosts)}"
        cable = ["type", "veth", "peer", "name", "wire", "netns", host.keeper.pid]
        self.hub.do("ip", "link", "add", port, *cable)
        self.hub.do("ip", "link", "set", port, "master", "wire", "up")
        self.switch_on(host)
        return host

    @staticmethod
    def switch_on(host):
        host.do("ip", "address", "add", f"{host.address}/24", "dev", "wire")
        # The kernel checks no MTU for a packet that it has yet to segment.
        host.do("ip", "link", "set", "wire", "gso_max_segs", 1, "up")

    @contextlib.contextmanager
    def cut(self, host, *others):
        """Their packets go to a card that does not exist, so they are lost without a word."""
        pairs = [pair for other in others for pair in ((host, other), (other, host))]
        for sender, receiver in pairs:
            nowhere = ["lladdr", "02:00:00:00:00:99", "nud", "permanent"]
            sender.do("ip", "neighbour", "replace", receiver.address, "dev", "wire", *nowhere)
        yield
        for sender, receiver in pairs:
            sender.do("ip", "neighbour", "delete", receiver.address, "dev", "wire")

    @contextlib.contextmanager
    def wrong_mtu(self, host):
        """The host's port of the switch passes small packets, and loses full ones."""
        port = f"port{self.hosts.index(host) + 1}"
        self.hub.do("ip", "link", "set", port, "mtu", 1200)
        yield
        self.hub.do("ip", "link", "set", port, "mtu", 1500)

    def close(self):
        for host in self.hosts:
            host.keeper.communicate()

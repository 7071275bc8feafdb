"""A stand-in for the user's program in an external run, which needs no PyTorch."""

import json
import select
import subprocess
import textwrap

import yaml

from tests.deploy.cluster import free_port
from tests.deploy.pods import environment_of


def pod_in_notes(printed):
    """The part of a pod's template that Helm tells the user to add."""
    lines = printed[printed.index("\n  metadata:\n") :].partition("\n\n")[0]
    return yaml.safe_load(textwrap.dedent(lines))


class Ranks:
    """A relay for each rank, with only what the release's notes give a pod."""

    def __init__(self, release, pod, count=2, **start):
        places = release.mount(pod["spec"], release.folder / f"{free_port()}")
        self.environment = environment_of(pod["spec"]["containers"][0], places)
        command = ["lockstep", "relay", "--coordinator", self.environment["LOCKSTEP_COORDINATOR"]]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.relays = [release.spawn(*command, env=self.environment, **pipes) for _ in range(count)]
        self.send(lambda rank: {"start": {"rank": rank, "world_size": count} | start})
        self.scaler = self.reply()["course"]["scaler"]

    def send(self, request_of):
        for rank, relay in enumerate(self.relays):
            print(json.dumps(request_of(rank)), file=relay.stdin, flush=True)

    def reply(self):
        """The next line of the relays, which must agree."""
        replies = []
        for relay in self.relays:
            assert select.select([relay.stdout], [], [], 60)[0], "no reply in a minute"
            replies.append(json.loads(relay.stdout.readline() or relay.stderr.read()))
        assert replies == replies[:1] * len(replies)
        assert "error" not in replies[0], replies[0]
        return replies[0]

    def step(self, **client):
        """Returns whether the step is applied."""
        step, scale = int(self.scaler.get("step", 0)) + 1, self.scaler["scale"]
        vote = {"step": step, "loss_scale": scale, "squared_norm": 4}
        self.send(lambda _: {"vote": vote | {"client": {"plain_loss": 2.5} | client}})
        decision = self.reply()["decision"]
        self.scaler = decision["course"]["scaler"]
        return decision.get("apply", False)

    def leave(self):
        self.send(lambda _: {"leave": True})
        for relay in self.relays:
            assert relay.wait(60) == 0

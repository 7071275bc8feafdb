"""Chats of mixed length, whose turns are passages of the demo's book."""

import json
import math
import random
from pathlib import Path

from bench.rounds import HERE

BOOK = HERE.parent / "examples/demo/opticks.txt"
# The lengths are log-normal, as those of instruction datasets roughly are.
MEDIAN_WORDS = 80
SIGMA = 0.8
LEAST_WORDS, MOST_WORDS = 12, 300
USERS_SHARE = 0.3


def write_chats(path: Path, count: int) -> None:
    """Each chat has one to three exchanges. The same count always gives the same file."""
    words = BOOK.read_text().split()
    draw = random.Random(0)

    def turn(role: str, length: float) -> dict[str, str]:
        first = draw.randrange(len(words) - MOST_WORDS)
        return {"role": role, "content": " ".join(words[first : first + math.ceil(length)])}

    with path.open("w") as file:
        for _ in range(count):
            length = draw.lognormvariate(math.log(MEDIAN_WORDS), SIGMA)
            exchanges = draw.randint(1, 3)
            each = min(max(length, LEAST_WORDS), MOST_WORDS) / exchanges
            messages = []
            for _ in range(exchanges):
                messages.append(turn("user", each * USERS_SHARE))
                messages.append(turn("assistant", each * (1 - USERS_SHARE)))
            print(json.dumps({"messages": messages}), file=file)

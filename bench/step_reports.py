"""The file in which the workers of a PyTorch peer report their steps to a benchmark."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Report:
    step: int
    time: float  # From time.monotonic(), which all processes of a machine share.
    samples: int  # All that the weights have been trained on, with this step's.
    at_full_strength: bool  # Both replicas computed the step, and neither had only just started.
    saving_seconds: float = 0  # The pause for a checkpoint since the report before.


class ReportFile:
    """Several processes may append to it and read it at once."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "steps.jsonl"

    def append(self, report: Report) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(asdict(report)) + "\n")

    def read(self) -> list[Report]:
        text = self.path.read_text() if self.path.exists() else ""
        *whole_lines, _ = text.split("\n")
        return [Report(**json.loads(line)) for line in whole_lines]

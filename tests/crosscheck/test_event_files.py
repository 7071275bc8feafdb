"""TensorBoard's own reader, on what `lockstep history --tensorboard` writes."""

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.guarded import Lab, ask
from tests.harness import lockstep


def test_a_tensorboard_that_is_running_shows_the_record_after_a_rollback(tmp_path):
    run, board = Lab(tmp_path).run().train("steps=20"), tmp_path / "board"
    running = EventAccumulator(str(board))

    def assert_shown(steps):
        lockstep("history", run.folder, "--tensorboard", board)
        losses = [(row["step"], np.float32(row["loss"])) for row in run.history()]
        assert len(losses) == steps
        for reader in (running, EventAccumulator(str(board))):
            points = reader.Reload().Scalars("train/loss")
            assert [(point.step, point.value) for point in points] == losses

    assert_shown(20)
    assert_shown(20)
    ask(run, "rollback", 10, "--skip", 2, "--set", "steps=13")
    run.train("steps=20")
    assert_shown(13)

"""Packed rows on the doubles."""

import pytest

from tests.reference_case import TOLERANCES
from tests.rows import assert_trains_as_padded


@pytest.mark.parametrize(
    ("case", "precision", "layout"),
    [("gpt2", "fp32", "{}"), ("lora", "fp32", "{data: 2}"), ("gemma3", "fp16", "{tensor: 2}")],
)
def test_packed_rows_train_as_rows_taken_one_at_a_time(train, tmp_path, case, precision, layout):
    def start(name, *settings):
        return train(*settings, case=case, name=name)

    settings = [f"precision={precision}", f"parallel={layout}"]
    assert_trains_as_padded(start, tmp_path, TOLERANCES[precision][:2], *settings)

"""Writes a folder of good inputs for each parser, for the fuzzer to start from."""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from tests.token_files import llmc, mask, megatron_index

REFERENCE = Path(__file__).parents[1] / "reference"
ROPE = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 16,
}
LLAMA = json.loads((REFERENCE / "llama/model/config.json").read_text()) | {"rope_scaling": ROPE}
SEEDS = {
    "job": [
        (REFERENCE / "gpt2/job.json").read_bytes(),
        (REFERENCE / "../../examples/demo/job.yaml").read_bytes(),
    ],
    "config": [(REFERENCE / "gpt2/model/config.json").read_bytes(), json.dumps(LLAMA).encode()],
    "safetensors": [save({"a": np.ones((2, 3), np.float16), "b": np.ones(1, np.float32)})],
    "text": [b"\xef\xbb\xbfone\r\ntwo\r"],
    "bin": [b"1a2b", llmc([1, 2], np.uint16), llmc([3], np.uint32)],
    "idx": [megatron_index([2, 3], np.uint16)],
    "mask": [mask([0, 1, 1, 0, 1])],
}

if __name__ == "__main__":
    for parser, seeds in SEEDS.items():
        Path(sys.argv[1], parser).mkdir(parents=True)
        for number, seed in enumerate(seeds):
            Path(sys.argv[1], parser, str(number)).write_bytes(seed)

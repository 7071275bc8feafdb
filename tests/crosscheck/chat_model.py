"""The published chat model of the fine-tuning checks, its chats, and its templates in TRL."""

import json
from pathlib import Path

import trl
from huggingface_hub import snapshot_download

CHATS = Path(__file__).parents[2] / "examples/chat/chats.jsonl"

# The model's own template does not mark what to train on, so TRL puts this one in its place.
TRL_TEMPLATE = (Path(trl.__file__).parent / "chat_templates/smollm2_training.jinja").read_text()

# TRL's marks take in the newline after a turn's end token. Where a template has no marks, Lockstep
# stops at the end token, as these do. The text is the same.
TEMPLATE_TO_END_TOKEN = TRL_TEMPLATE.replace(
    "{{- message['content'] + '<|im_end|>\\n' }}\n        {%- endgeneration %}",
    "{{- message['content'] + '<|im_end|>' }}{%- endgeneration %}{{- '\\n' }}",
)
assert TEMPLATE_TO_END_TOKEN != TRL_TEMPLATE


def download_chat_model():
    files = ["*config.json", "tokenizer.json", "special_tokens_map.json", "model.safetensors"]
    return Path(
        snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files, ignore_patterns=["*/*"]
        )
    )


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]

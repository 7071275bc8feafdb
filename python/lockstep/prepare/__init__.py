"""Turns text and JSONL into a Megatron dataset, with a model's tokenizer.

`lockstep prepare` runs this package as `python -m lockstep.prepare MODEL PREFIX FILE...`. Files
flow through it in blocks, so its memory does not grow with them:

    text_files, jsonl -> encoder, windows, landmarks -> dataset, rows_writer -> output_files
"""

"""Turns texts, rows, chats and token shards into a Megatron dataset, with a model's tokenizer.

`lockstep prepare` runs this package as `python -m lockstep.prepare MODEL PREFIX FILE...`. Files
flow through it in blocks, so its memory does not grow with them:

    containers, syntax        which format a file has
    *_records, text_files     its records, or its text
    rows, messages            what a record means
    chats, turns              a chat's text, and the parts of it that are supervised
    encoder, token_shards     tokens
    dataset, meta             the files that are written
"""

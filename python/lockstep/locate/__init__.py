"""Finds the text of samples, and the file and the lines that each came from.

`lockstep explain` runs this package as `python -m lockstep.locate REQUEST.json ANSWER.json`:

    {"model": FOLDER, "samples": [
        {"dataset": PATH.bin, "token_bytes": 2, "header_bytes": 0, "first_token": 0, "tokens": 9}]}

    {"samples": [{"file": PATH, "row": 1, "last_row": 2, "text": "..."}]}

The answer has the samples in the same order, and leaves out each key that cannot be known.
"""

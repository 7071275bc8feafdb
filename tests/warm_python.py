"""Runs each line of its input, a JSON [code, arguments, folder, variables], in a forked process.

It runs under LOCKSTEP_PYTHON, and imports the slow libraries once for all. For each line it prints
the JSON [exit code, output].
"""

import json
import os
import sys
import tempfile
import traceback

import pyarrow.parquet  # noqa: F401
from transformers import AutoTokenizer, LlamaConfig, TokenizersBackend  # noqa: F401


def run_and_exit(code, arguments, folder, variables):
    status = 0
    try:
        os.chdir(folder)
        os.environ.update(variables)
        sys.argv = ["-c", *arguments]
        exec(code, {"__name__": "__main__"})
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        traceback.print_exc()
        status = 99
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


for line in sys.stdin:
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        if (pid := os.fork()) == 0:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            run_and_exit(*json.loads(line))
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        print(json.dumps([status, output.read()]), flush=True)

"""usage: python -m lockstep.prepare TOKENIZER_FOLDER PREFIX FILE..."""

import os
import sys
from pathlib import Path

from lockstep.errors import EXIT_BAD_INPUT, EXIT_FAILURE, BadInput, Failure
from lockstep.prepare.signals import ignore_stop_signals, raise_on_stop_signals
from lockstep.terminal import say, silence_libraries


def main(words: list[str]) -> int:
    # There are no flags, so a path may begin with a dash.
    if len(words) < 3:
        print(__doc__, file=sys.stderr)
        return EXIT_BAD_INPUT
    model, prefix, *paths = words
    silence_libraries()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy would reserve a buffer for each core.
    try:
        raise_on_stop_signals()
        # This import is slow enough for Ctrl-C to land in it.
        from lockstep.prepare.convert import prepare

        prepare(Path(model), prefix, [Path(path) for path in paths])
    except (BadInput, Failure) as error:
        ignore_stop_signals()
        say(f"lockstep: {error}", sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, BadInput) else EXIT_FAILURE
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""usage: python -m lockstep.prepare MODEL_FOLDER PREFIX FILE..."""

import signal
import sys
from pathlib import Path

from lockstep.prepare.convert import prepare
from lockstep.prepare.errors import BadInput

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2


def main(words: list[str]) -> int:
    # There are no flags, so a path may begin with a dash.
    if len(words) < 3:
        print(__doc__, file=sys.stderr)
        return EXIT_BAD_INPUT
    model, prefix, *paths = words
    # SIGTERM raises KeyboardInterrupt, as Ctrl-C does, so that the partial files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        prepare(Path(model), prefix, [Path(path) for path in paths])
    except (BadInput, OSError, KeyboardInterrupt) as error:
        print(f"lockstep: {str(error) or 'interrupted'}", file=sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, BadInput) else EXIT_FAILURE
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

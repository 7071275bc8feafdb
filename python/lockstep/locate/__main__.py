"""usage: python -m lockstep.locate REQUEST.json ANSWER.json"""

import json
import sys
from pathlib import Path

from lockstep.errors import EXIT_BAD_INPUT, EXIT_FAILURE, BadInput, Failure
from lockstep.locate.answers import Answer, answer_request
from lockstep.locate.request import read_request
from lockstep.terminal import say, silence_libraries


def write_answers(answers: list[Answer], path: Path) -> None:
    try:
        with path.open("w", encoding="utf-8") as file:
            json.dump({"samples": answers}, file, ensure_ascii=False)
    except OSError as error:
        raise Failure(
            f"{path}: cannot be written: {error.strerror}. Check its folder, and the free space."
        ) from None


def main(words: list[str]) -> int:
    if len(words) != 2:
        print(__doc__, file=sys.stderr)
        return EXIT_BAD_INPUT
    silence_libraries()
    try:
        write_answers(answer_request(read_request(Path(words[0]))), Path(words[1]))
    except (BadInput, Failure) as error:
        say(f"lockstep: {error}", sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, BadInput) else EXIT_FAILURE
    except KeyboardInterrupt:
        say("lockstep: interrupted by SIGINT.", sys.stderr)
        return EXIT_FAILURE
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

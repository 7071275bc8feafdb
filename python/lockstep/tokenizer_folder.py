"""Loads a model folder's tokenizer with transformers, offline and without the folder's code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lockstep.errors import BadInput, brief, lacks_library
from lockstep.tokenizer_file import read_json

# The files that can hold a vocabulary, in the order in which transformers prefers them.
VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
)
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def vocabulary_file(folder: Path) -> Path | None:
    return next((folder / name for name in VOCABULARY_FILES if (folder / name).is_file()), None)


def token_ids(value: object) -> list[int]:
    """Reads a setting such as eos_token_id, which is one id or a list."""
    values = value if isinstance(value, list) else [value]
    return [one for one in values if isinstance(one, int) and 0 <= one < 1 << 31]


def check_files(folder: Path) -> Path:
    """Returns the vocabulary's file. transformers would pass over each fault that this refuses."""
    for name in (*VOCABULARY_FILES, *SETTINGS_FILES, "merges.txt", "chat_template.jinja"):
        if (folder / name).is_symlink() and not (folder / name).exists():
            raise BadInput(f"{folder / name}: is a link to a missing file. Download it again.")
    file = vocabulary_file(folder)
    if file is None:
        raise BadInput(
            f"{folder / 'tokenizer.json'}: is missing, and so are tokenizer.model and vocab.json. "
            "Download the tokenizer, or write it with save_pretrained."
        )
    settings, *_ = [read_json(folder / name) for name in SETTINGS_FILES]
    code = settings.get("auto_map")
    if code and (isinstance(code, list) or "AutoTokenizer" in code):
        raise BadInput(
            f'{folder / "tokenizer_config.json"}: "auto_map" asks for the model\'s own code, '
            "which Lockstep never runs. Remove that key if tokenizer.json describes the tokenizer."
        )
    return file


@contextmanager
def utf8_name(folder: Path) -> Iterator[str]:
    """The tokenizers library opens no path that is not UTF-8, so a descriptor stands for one."""
    if str(folder).isprintable():
        yield str(folder.absolute())
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def from_pretrained(folder: Path, file: Path) -> Any:
    """With no class named, AutoTokenizer would guess one and discard tokenizer.json's rules."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy would reserve a buffer for each core.
    config = read_json(folder / "config.json")
    named = (config | read_json(folder / "tokenizer_config.json")).get("tokenizer_class")
    with utf8_name(folder) as name:
        if named or file.name != "tokenizer.json":
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(
                name, local_files_only=True, trust_remote_code=False
            )
        from transformers import TokenizersBackend

        tokenizer = TokenizersBackend.from_pretrained(name, local_files_only=True)
    for role in ("bos_token", "eos_token"):  # A class would have had defaults for these.
        ids = token_ids(config.get(f"{role}_id"))
        if ids and getattr(tokenizer, role) is None:
            setattr(tokenizer, role, tokenizer.convert_ids_to_tokens(ids[0]))
    return tokenizer


def load_tokenizer(folder: Path) -> Any:
    """Returns transformers' tokenizer. Its `backend_tokenizer` neither truncates nor pads."""
    file = check_files(folder)
    try:
        import tokenizers  # noqa: F401  Without it, transformers fails with pages of advice.
    except ImportError as error:
        raise lacks_library(error) from None
    try:
        tokenizer = from_pretrained(folder, file)
    except (BadInput, MemoryError, ModuleNotFoundError):
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise BadInput(
            f"{file}: cannot be loaded with the settings in its folder: {brief(error)}. "
            "Download the tokenizer again, or repair it."
        ) from None
    kind = type(tokenizer).__name__
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise BadInput(
            f"{folder}: has a {kind}, which the tokenizers library cannot run. "
            "Tokenize the data yourself, and give the tokens as .npy files."
        )
    # A class that finds none of its files starts with its special tokens alone.
    if file.name not in ("tokenizer.json", *tokenizer.vocab_files_names.values()):
        raise BadInput(
            f"{file}: is not a file that {kind} reads. Download the model's tokenizer.json."
        )
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return tokenizer

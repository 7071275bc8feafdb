"""Loads a model folder's tokenizer as transformers does, offline and without its own code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from lockstep.errors import BadInput, brief
from lockstep.tokenizer_file import load_tokenizer, read_json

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
TOKEN_FILES = ("special_tokens_map.json", "added_tokens.json")
SETTINGS_FILES = ("tokenizer_config.json", *TOKEN_FILES)
SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
# The settings that only a tokenizer class gives a meaning to.
CLASS_SETTINGS = ("tokenizer_class", "legacy", "add_prefix_space", "do_lower_case")


def vocabulary_file(folder: Path) -> Path | None:
    return next((folder / name for name in VOCABULARY_FILES if (folder / name).is_file()), None)


def token_ids(value: object) -> list[int]:
    """Reads a setting such as eos_token_id, which is one id or a list."""
    values = value if isinstance(value, list) else [value]
    return [one for one in values if isinstance(one, int) and 0 <= one < 1 << 31]


def needs_own_code(folder: Path) -> bool:
    classes = read_json(folder / "tokenizer_config.json").get("auto_map")
    return "AutoTokenizer" in classes if isinstance(classes, dict) else bool(classes)


def check_files(folder: Path) -> Path:
    """Returns the vocabulary's file. transformers would pass over a broken link."""
    for name in (*VOCABULARY_FILES, *SETTINGS_FILES, "merges.txt", "chat_template.jinja"):
        if (folder / name).is_symlink() and not (folder / name).exists():
            raise BadInput(f"{folder / name}: is a link to a missing file. Download it again.")
    file = vocabulary_file(folder)
    if file is None:
        raise BadInput(
            f"{folder / 'tokenizer.json'}: is missing, and so are tokenizer.model and vocab.json. "
            "Download the tokenizer, or write it with save_pretrained."
        )
    for name in SETTINGS_FILES:
        read_json(folder / name)  # Its error names the file, and transformers' does not.
    if needs_own_code(folder):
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


@contextmanager
def loading_errors(file: Path) -> Iterator[None]:
    """transformers raises errors of any kind for files that it does not expect."""
    try:
        yield
    except (MemoryError, ModuleNotFoundError):
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise BadInput(
            f"{file}: cannot be loaded with the settings in its folder: {brief(error)}. "
            "Download the tokenizer again, or repair it."
        ) from None


class FolderTokenizer:
    """`backend` is the tokenizers library's object, and neither truncates nor pads."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.file = folder, check_files(folder)
        self.config = read_json(folder / "config.json")
        self.settings = read_json(folder / "tokenizer_config.json")
        if self.is_bare():
            self.backend = self.load_bare()
            end = self.settings.get("eos_token")
        else:
            self.backend = self.backend_of_pretrained()
            end = self.pretrained.eos_token
        ids = token_ids(self.backend.token_to_id(end) if end else None)
        ids += token_ids(self.config.get("eos_token_id"))
        self.end_token: int | None = ids[0] if ids else None

    def needs_class(self) -> bool:
        settings = self.config | self.settings
        named = any(settings.get(key) is not None for key in CLASS_SETTINGS)
        return named or self.file.name != "tokenizer.json"

    def is_bare(self) -> bool:
        """Whether tokenizer.json says all, which saves the second that transformers takes."""
        only_names_tokens = all(
            key == "chat_template" or (key in SPECIAL_ROLES and isinstance(value, str))
            for key, value in self.settings.items()
        )
        has_token_files = any((self.folder / name).exists() for name in TOKEN_FILES)
        return only_names_tokens and not has_token_files and not self.needs_class()

    def load_bare(self) -> Any:
        """As in transformers, a token that has a role is special: its text becomes that token."""
        backend = load_tokenizer(self.file)
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        named = {self.settings[role] for role in SPECIAL_ROLES if role in self.settings} - added
        backend.add_special_tokens([one for one in named if backend.token_to_id(one) is not None])
        return backend

    def backend_of_pretrained(self) -> Any:
        kind = type(self.pretrained).__name__
        backend = getattr(self.pretrained, "backend_tokenizer", None)
        if backend is None:
            raise BadInput(
                f"{self.folder}: has a {kind}, which the tokenizers library cannot run. "
                "Tokenize the data yourself, and give the tokens as .npy files."
            )
        # A class that finds none of its files starts with its special tokens alone.
        if self.file.name not in ("tokenizer.json", *self.pretrained.vocab_files_names.values()):
            raise BadInput(
                f"{self.file}: is not a file that {kind} reads. Download the tokenizer.json."
            )
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self.pretrained.split_special_tokens
        return backend

    @cached_property
    def pretrained(self) -> Any:
        """transformers' tokenizer, which also has the chat templates."""
        os.environ["HF_HUB_OFFLINE"] = "1"
        with loading_errors(self.file), utf8_name(self.folder) as name:
            if self.needs_class():
                from transformers import AutoTokenizer

                return AutoTokenizer.from_pretrained(
                    name, local_files_only=True, trust_remote_code=False
                )
            # AutoTokenizer would guess a class, and drop the rules in tokenizer.json for its own.
            from transformers import TokenizersBackend

            # Given this argument, transformers accepts a file that has no "added_tokens".
            options: dict[str, Any] = {"added_tokens_decoder": {}} if self.is_bare() else {}
            tokenizer = TokenizersBackend.from_pretrained(name, local_files_only=True, **options)
            for role in ("bos_token", "eos_token"):  # A class would have had defaults for these.
                ids = token_ids(self.config.get(f"{role}_id"))
                if ids and getattr(tokenizer, role) is None:
                    setattr(tokenizer, role, tokenizer.convert_ids_to_tokens(ids[0]))
            return tokenizer

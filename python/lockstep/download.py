"""usage: python -m lockstep.download NAME LINK

Fetches the model NAME from the Hugging Face hub into the hub's cache, and makes LINK a symbolic
link to its folder there. A LINK that exists already decides the revision.
"""

import errno
import json
import os
import shutil
import signal
import sys
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    logging,
    snapshot_download,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars

from lockstep.errors import EXIT_BAD_INPUT, EXIT_FAILURE, BadInput, Failure
from lockstep.terminal import say

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

# What training reads beside the weights, and what an export takes along.
COMPANIONS = [
    CONFIG,
    ADAPTER_CONFIG,
    "adapter_model.safetensors",
    "generation_config.json",
    "tokenizer*.json",
    "tokenizer.model*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "tekken.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]

FREE_SPACE = "Free some space, or set HF_HOME to a folder on another disk."


def not_fetched(name: str, why: str) -> str:
    return f"{name}: is neither a folder nor a model that could be fetched: {why}"


def matches(file: str, pattern: str) -> bool:
    """As in a shell, a `*` does not reach into a folder."""
    return file.count("/") == pattern.count("/") and fnmatchcase(file, pattern)


def list_files(name: str, snapshot: Path) -> dict[str, int]:
    """Returns the size of each file that the hub has in this revision, without asking the hub.

    Older clients kept no listing in the cache, so there the snapshot's own files stand for it.
    """
    try:
        tree = get_cached_repo_tree(name, revision=snapshot.name, cache_dir=snapshot.parents[2])
    except errors.CachedRepoTreeNotFoundError:
        return {str(path.relative_to(snapshot)): 0 for path in snapshot.rglob("*")}
    return {file.path: file.size for file in tree}


def weight_files(name: str, snapshot: Path, files: Collection[str]) -> list[str]:
    """Chooses as the reader of a model folder does, since a model may have its weights twice."""
    if WEIGHTS in files:
        return [WEIGHTS]
    if WEIGHTS_INDEX not in files:
        return [file for file in files if matches(file, "*.safetensors")]
    if not (snapshot / WEIGHTS_INDEX).exists():
        return [WEIGHTS_INDEX]
    try:
        shards = json.loads((snapshot / WEIGHTS_INDEX).read_bytes())["weight_map"].values()
        return [WEIGHTS_INDEX, *sorted({str(shard) for shard in shards})]
    except (ValueError, LookupError, TypeError, AttributeError):
        why = f"its {WEIGHTS_INDEX} does not list the weights. Name another model."
        raise BadInput(not_fetched(name, why)) from None


def missing_files(name: str, snapshot: Path) -> dict[str, int]:
    """Returns the size of each file that is needed and is not yet in the snapshot."""
    files = list_files(name, snapshot)
    needed = [file for file in files if any(matches(file, pattern) for pattern in COMPANIONS)]
    needed += weight_files(name, snapshot, files)
    return {file: files.get(file, 0) for file in needed if not (snapshot / file).exists()}


def why_unusable(name: str, snapshot: Path) -> str | None:
    files = list_files(name, snapshot)
    if CONFIG not in files and ADAPTER_CONFIG not in files:
        return f"it has no {CONFIG}. Name a model in the format of transformers."
    if not weight_files(name, snapshot, files):
        return (
            "it has no weights in safetensors files. Load it in transformers, write it with "
            "save_pretrained(), and name that folder."
        )
    return None


def is_whole(name: str, snapshot: Path) -> bool:
    return not why_unusable(name, snapshot) and not missing_files(name, snapshot)


def pinned_snapshot(name: str, link: Path) -> Path | None:
    """Returns where the link leads, even if that folder is gone, or None if there is no link."""
    if not os.path.lexists(link):
        return None
    if link.is_symlink():
        snapshot = link.readlink()  # CACHE/models--OWNER--MODEL/snapshots/REVISION
        if snapshot.parts[-3:-1] == (
            repo_folder_name(repo_id=name, repo_type="model"),
            "snapshots",
        ):
            return link.absolute().parent / snapshot
    raise BadInput(
        f"{link}: holds another model than {name}. Name the model that the run began with, or use "
        "a new run folder."
    )


def fetch(name: str, revision: str | None) -> Path:
    """Returns the whole snapshot of a revision, or else of the newest."""
    # This also stores the listing of the revision's files, from which the rest are chosen.
    snapshot = Path(
        snapshot_download(name, revision=revision, allow_patterns=[CONFIG, WEIGHTS_INDEX])
    )
    if why := why_unusable(name, snapshot):
        raise BadInput(not_fetched(name, why))
    missing = missing_files(name, snapshot)
    if not missing:
        return snapshot

    cache = snapshot.parents[2]
    size, free = sum(missing.values()), shutil.disk_usage(cache).free
    if size > free:
        why = (
            f"it needs {size / 1e9:.2f} GB in {cache}, which has {free / 1e9:.2f} GB. {FREE_SPACE}"
        )
        raise Failure(not_fetched(name, why))
    if not constants.HF_HUB_OFFLINE:
        say(f"downloading {name}, {size / 1e9:.2f} GB, to {cache}", sys.stderr)
    # On this thread, a signal ends a download at once, and its partial file is removed.
    for file in missing:
        hf_hub_download(name, file, revision=snapshot.name)
    return snapshot


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def explain(name: str, error: Exception) -> BadInput | Failure:
    """The library wraps many errors in one that says "not in the cache", so the causes decide."""
    hub = constants.ENDPOINT
    causes = list(causes_of(error))
    for cause in causes:
        if why := why_refused(name, cause):
            return BadInput(not_fetched(name, why))
        # The library's native downloader gives the system's error only as text.
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(number) in str(cause):
                why = f"{constants.HF_HUB_CACHE}: {os.strerror(number)}. {FREE_SPACE}"
                return Failure(not_fetched(name, why))
    said = str(causes[-1]).strip().partition("\n")[0].rstrip(".") or type(causes[-1]).__name__
    why = (
        f"the download from {hub} failed: {said}. Check the network and HF_ENDPOINT, and try again."
    )
    return Failure(not_fetched(name, why))


def why_refused(name: str, error: BaseException) -> str | None:
    """Returns the cause and the remedy of an error that trying again would not cure."""
    hub = constants.ENDPOINT
    match error:
        case errors.HFValidationError():
            return "a name on the hub is OWNER/MODEL. Correct the path or the name."
        case errors.OfflineModeIsEnabled():
            return (
                f"HF_HUB_OFFLINE is set, and {constants.HF_HUB_CACHE} does not have all of it. "
                "Unset that variable, or set HF_HOME to a cache that has the model."
            )
        case errors.GatedRepoError():
            return f"it is gated. Ask for access at {hub}/{name}, and set HF_TOKEN to your token."
        case errors.RepositoryNotFoundError():
            return (
                f"{hub} has no such model. Correct the path or the name, or set HF_TOKEN if the "
                "model is private."
            )
        case errors.RevisionNotFoundError():
            return (
                f"{hub} no longer has the revision that this run began with. Set HF_HOME to a "
                "cache that has it, or begin a new run."
            )
        case errors.RemoteEntryNotFoundError():
            return f"{error.response.url} is missing. Name another model."
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return (
                f"{hub} refused it with status {error.response.status_code}. Check the name, "
                "HF_ENDPOINT, and that HF_TOKEN may read the model."
            )
        case OSError(errno=errno.EACCES | errno.EROFS | errno.ENOTDIR) if error.filename:
            return f"{error.filename}: {error.strerror}. Set HF_HOME to a folder that is writable."
    return None


def link_atomically(link: Path, snapshot: Path) -> None:
    new = link.with_name(f"{link.name}.{os.getpid()}.new")
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        new.unlink(missing_ok=True)
        new.symlink_to(snapshot)
        new.replace(link)
        folder = os.open(link.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)
    except OSError as error:
        kind = Failure if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO) else BadInput
        raise kind(
            f"{link}: cannot be written: {error.strerror}. Name a writable run folder with room."
        ) from None


def download(name: str, link: Path) -> None:
    try:
        pinned = pinned_snapshot(name, link)
        if pinned and is_whole(name, pinned):
            return
        snapshot = fetch(name, pinned.name if pinned else None)
    except BadInput:
        raise
    except Exception as error:  # The library passes on those of its HTTP client and of Rust too.
        raise explain(name, error) from None
    link_atomically(link, snapshot)


def main(words: list[str]) -> int:
    if len(words) != 2:
        print(__doc__, file=sys.stderr)
        return EXIT_BAD_INPUT
    name, link = words
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if "HF_HUB_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()
    if not os.isatty(2):
        disable_progress_bars()
    try:
        download(name, Path(link))
    except KeyboardInterrupt:
        say(f"lockstep: {name}: the download was interrupted. Whole files are kept.", sys.stderr)
        return EXIT_FAILURE
    except (BadInput, Failure) as error:
        say(f"lockstep: {error}", sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, BadInput) else EXIT_FAILURE
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

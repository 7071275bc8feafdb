"""Answers for each sample with the best that its dataset's files and the tokenizer allow."""

from collections import defaultdict
from contextlib import ExitStack, suppress

from lockstep.errors import reading
from lockstep.locate.documents import DocumentIndex
from lockstep.locate.files import TokenFile, Unusable
from lockstep.locate.request import Dataset, Request
from lockstep.locate.rows_reader import RowsReader
from lockstep.newline_counts import NewlineCounts
from lockstep.tokenizer_file import tokenizer_errors
from lockstep.tokenizer_folder import FolderTokenizer, needs_own_code, vocabulary_file

Answer = dict[str, str | int]


def place_in_source(rows: RowsReader, sample: range) -> Answer:
    path, part = rows.main_source(sample)
    place: Answer = {"file": path.decode(errors="backslashreplace")}
    first, last = rows.lines_of(part[0]), rows.lines_of(part[-1])
    if first and last:
        place |= {"row": first[0], "last_row": last[-1]}
    return place


class Locator:
    """Names the place of samples in one dataset: by its .rows if it can, or else by its .idx."""

    def __init__(self, tokens: TokenFile, counts: NewlineCounts | None) -> None:
        self.rows: RowsReader | None = None
        self.documents: DocumentIndex | None = None
        with suppress(Unusable, OSError):
            self.rows = RowsReader(tokens, counts)
        with suppress(Unusable, OSError):
            self.documents = DocumentIndex(tokens)

    def place_of(self, sample: range) -> Answer:
        if self.rows:
            with suppress(Unusable, OSError):
                return place_in_source(self.rows, sample)
        if self.documents:
            with suppress(Unusable, OSError):
                first, last = map(self.documents.document_of, (sample[0], sample[-1]))
                return {"row": first, "last_row": last}
        return {}


def answer_request(request: Request) -> list[Answer]:
    with reading(request.model):
        file = None if needs_own_code(request.model) else vocabulary_file(request.model)
        tokenizer = FolderTokenizer(request.model).backend if file else None
    counts = None if tokenizer is None else NewlineCounts(tokenizer)

    # One dataset is open at a time, since there may be more than the limit on open files.
    by_dataset: dict[Dataset, list[int]] = defaultdict(list)
    for index, sample in enumerate(request.samples):
        by_dataset[sample.dataset].append(index)
    answers: list[Answer] = [{} for _ in request.samples]
    for dataset, indices in by_dataset.items():
        with (
            reading(dataset.path),
            tokenizer_errors(f"{dataset.path}: cannot be decoded with {file}"),
            ExitStack() as stack,
        ):
            tokens = TokenFile(dataset, stack)
            locator = Locator(tokens, counts)
            for index in indices:
                ids = tokens.read(request.samples[index].tokens)
                answers[index] = locator.place_of(request.samples[index].tokens)
                if tokenizer is not None:
                    answers[index]["text"] = tokenizer.decode(ids, skip_special_tokens=False)
    return answers

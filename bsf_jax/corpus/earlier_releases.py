"""Reads text as versions 0.1 and 0.2 did. Only the jobs that they began use it, to go on with the same tokens.

They read a special token in plain text as characters, and never cut a record. They read every file from its start.
"""

import contextlib
import dataclasses
import itertools
import logging
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from bsf_jax import left_out
from bsf_jax.corpus.sample import Sample, Sampler
from bsf_jax.corpus.special_tokens import SpecialTokens, delimiters_of
from bsf_jax.corpus.survey import Listing, Survey, cached_survey
from bsf_jax.corpus.text_files import TextFiles
from bsf_jax.corpus.tokenizer import Tokenized, Tokenizer
from bsf_jax.errors import BsfError
from bsf_jax.formats import paths
from bsf_jax.formats.documents import Document
from bsf_jax.formats.site import UNRECORDED
from bsf_jax.formats.windows import runs_of
from bsf_jax.lm.repository import Repository
from bsf_jax.readers.conversations import Messages
from bsf_jax.readers.hub_datasets import DATASET
from bsf_jax.readers.stretches import Stretch
from bsf_jax.readers.text import find_text_files, read_file

_log = logging.getLogger(__name__)
_FILES_IN_TURN = 64
_FIRST_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".txt", ".text", ".md")
_FIRST_SKIPPED = ("dataset_info.json", "dataset_dict.json", "state.json")
_TRAIN = {"train", "training"}
_OTHER_SPLITS = {"dev", "eval", "evaluation", "heldout", "holdout", "test", "testing", "val", "valid", "validation"}
_LAST_WORDS = re.compile(r"([a-z]+)(?:[-_](?:data|set|split|sft|shard|part|chunk))?(?![a-z]|[-_ ][a-z])")


def earlier_sample(
    text: Sequence[paths.PathLike], text_field: str, repository: Repository, max_tokens: int, token_digest: str
) -> Sample | None:
    """Returns the sample with this digest that version 0.2 or 0.1 drew from some text, if either did."""
    tokenizer = EarlierTokenizer(repository)
    versions = ("0.2", _second_files_in, Sampler), ("0.1", _first_files_in, _FirstSampler)
    for version, files_in, sampler in versions:
        with contextlib.suppress(BsfError):  # that version could not read this input, so the job is not its own
            sample = sampler(_EarlierTextFiles(_find(text, files_in), text_field, tokenizer)).draw(max_tokens)
            if sample.digest == token_digest:
                _log.info(f"This job keeps the sample that it began with, which it reads as version {version} did.")
                return sample
    return None


class EarlierTokenizer(Tokenizer):
    """Gives the tokens that those versions gave."""

    def __init__(self, repository: Repository):
        super().__init__(repository)
        self.special = _EarlierSpecialTokens(repository)

    def render_chat(self, messages: Messages, /, **variables: Any) -> str:
        """Returns a conversation's text, without an opening BOS."""
        return super().render_chat(messages, **variables).removeprefix(self._tokenizer.bos_token or "")

    def _from_texts(self, documents: list[Document], **options: Any) -> Iterator[Tokenized]:
        for is_chat, alike in itertools.groupby(documents, lambda document: document.is_chat):
            yield from super()._from_texts(list(alike), split_special_tokens=not is_chat)

    def _from_ids(self, document: Document) -> Tokenized:
        token_ids = np.asarray(document.token_ids)
        positions = np.concatenate(self.special.documents_in(token_ids, document.has_mask))
        return super()._from_ids(dataclasses.replace(document, token_ids=token_ids[positions]))


class _EarlierSpecialTokens(SpecialTokens):
    """Gives special tokens the roles that they had in those versions."""

    def between_delimiters(self, token_ids: Int[np.ndarray, " T"]) -> slice:
        """Returns all of the ids, since a text kept any delimiters that it spelled."""
        return slice(0, len(token_ids))

    def documents_in(self, token_ids: Int[np.ndarray, " T"], has_mask: bool) -> list[Int[np.ndarray, " n"]]:
        """Drops the padding token anywhere, any BOS at the start, and all but one EOS at the end."""
        is_eos = token_ids == self._tokenizer.eos_token_id
        is_text = is_eos | ~np.isin(token_ids, self.pad_ids)
        has_text_from_here = np.logical_or.accumulate((is_text & ~is_eos)[::-1])[::-1]
        is_text[1:] &= has_text_from_here[:-1]
        (bos,) = delimiters_of(self._repository, UNRECORDED).opening
        return runs_of(np.flatnonzero(is_text & np.logical_or.accumulate(is_text & (token_ids != bos))))


class _EarlierTextFiles(TextFiles):
    """Gives the documents that those versions read."""

    def reach(self, stretch: Stretch) -> float:
        """Returns 0, since no file was read further than its share of a sample called for."""
        return 0

    def _documents(self, stretch: Stretch, counts: left_out.Counts) -> Iterator[Document]:
        return read_file(stretch, self._text_field, self.tokenizer.render_chat, counts)

    def _cut(self, file: Path | str, size: int, count: int) -> list[Stretch]:
        return [Stretch(file)]


class _FirstSampler(Sampler):
    """Takes a document from each of 64 files in turn, and numbers them in that order, as version 0.1 did."""

    def _survey(self, max_tokens: int, factor: int) -> Survey:
        budget = 8 * max_tokens * factor

        def read(_: int, listing: Listing) -> None:
            for address, document in self._in_turn(listing.counts):
                if listing.bytes >= budget:
                    listing.is_whole = False
                    break
                listing.add(address, document)

        return cached_survey(self._text, self._cache, budget, groups=1, read_group=read)

    def _numbering(self, addresses: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        return np.arange(len(addresses))

    def _in_turn(self, counts: left_out.Counts) -> Iterator[tuple[int, Document]]:
        names = list(map(Path, self._text.files))
        files = sorted(range(len(names)), key=lambda file: (zlib.crc32(bytes(Path(names[file].name))), names[file]))
        for first in range(0, len(files), _FILES_IN_TURN):
            readers = [self._text.read(file, counts) for file in files[first : first + _FILES_IN_TURN]]
            for turn in itertools.zip_longest(*readers):
                yield from filter(None, turn)


def _find(patterns: Sequence[paths.PathLike], files_in: Callable[[Path], list[Path]]) -> list[Path | str]:
    """Finds files as today, except in a folder, where `files_in` chooses them."""
    files: set[Path | str] = set()
    for pattern in patterns:
        is_folder = not str(pattern).startswith(DATASET) and paths.to_path(pattern).is_dir()
        files.update(files_in(paths.to_path(pattern)) if is_folder else find_text_files([pattern]))
    if not files:
        raise BsfError("That version read none of these files.")
    return list(files)


def _first_files_in(folder: Path) -> list[Path]:
    """Version 0.1 took every split, and any README or licence."""
    files = []
    for path in paths.files_under(folder):
        is_hidden = any(part.startswith(".") for part in path.parts[len(folder.parts) :])
        is_text = path.name.lower().removesuffix(".gz").endswith(_FIRST_SUFFIXES)
        if is_text and not is_hidden and path.name not in _FIRST_SKIPPED:
            files.append(path)
    return files


def _second_files_in(folder: Path) -> list[Path]:
    """Version 0.2 took more names for those of splits."""
    files = map(paths.to_path, find_text_files([folder], train_only=False))
    splits = {file: _split_of(folder, file.parts[len(folder.parts) :]) for file in files}
    has_train = "train" in splits.values()
    return [file for file, split in splits.items() if split != "other" or not has_train]


def _split_of(folder: Path, names: Sequence[str]) -> str | None:
    """Returns "train", "other" or None, from the outermost of the names that lead from a folder to its file."""
    for depth, name in enumerate(names):
        is_file = depth == len(names) - 1
        words = set((_LAST_WORDS if is_file else re.compile("[a-z]+")).findall(name.lower()))
        if folder.joinpath(*names[:depth], "dataset_dict.json").exists():
            return "train" if words & _TRAIN else "other"
        if (is_file or len(words) == 1) and words & (_TRAIN | _OTHER_SPLITS):
            return "train" if words & _TRAIN else "other"
    return None

"""Finds the files that users name: one by one, by a glob, or by their folder."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats.paths import PathLike, absolute, files_under, is_remote, matching, to_path
from bsf_jax.readers.opening import suffix_of, uncompressed_name

_ABOUT_THE_DATA = re.compile(
    r"""
    (readme|licen[cs]e|copying)(\.(txt|text|md|rst))?
    | readme[-_.][\w-]+(\.(txt|text|md|rst))?
    | licen[cs]e[-_.](apache|bsd|cc|code|data|gpl|mit|odc)([-_.\d][\w.-]*)?
    | (attribution|authors|changelog|checksums|citation|contributing|datasheet|(md5|sha256)sums|notice|sources
       |requirements)
      (\.(txt|md|rst|cff|bib))?
    | (attribution|manifest|metadata)\.(json|jsonl|csv|tsv)
    | (cfg|config|croissant|dataset[-_](dict|infos?|metadata)|datapackage|index|meta|state|stats)\.json
    """,
    re.VERBOSE,
)
_LICENCE_FOLDERS = {"licences", "licenses"}
_DATASETS_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")  # `Dataset.map` leaves these copies beside a saved set
_SPLIT = re.compile(
    r"""
    (?P<before>.*) (?<![a-z])
    (?P<split>train|test|val|valid|validation|dev|eval|heldout|holdout|training|testing|evaluation)
    ([-_]?(data|set|split|shard|part|chunk))? (?![a-z]) (?P<after>[^\d.]*)  # any number or suffix may follow
    """,
    re.VERBOSE,
)
_EVERYDAY_WORDS = {"training", "testing", "evaluation"}  # these are also the titles of documents
_NOT_TRAIN = "in a split other than train, which is read only if you name it"


def find_files(
    patterns: Sequence[PathLike], wanted: Callable[[Path], bool], kind: str, train_only: bool = False
) -> list[Path]:
    """Expands files, globs and folders, and reports the files that it leaves out. A file that is named is always taken.

    Of a folder, it takes the `wanted` files at any depth, except those that are hidden or only describe the data.
    With `train_only`, a train split's other splits are left out too.
    """
    taken: dict[str, Path] = {}
    causes: dict[Path, str] = {}
    for pattern in map(to_path, patterns):
        is_named = pattern.exists()
        matches = [pattern] if is_named else matching(pattern)
        if not matches:
            raise BsfError(f"{pattern} does not exist.")
        files: dict[Path, str] = {}  # why each is left out, or "" if it is taken
        for match in matches:
            if match.is_dir():
                files |= _files_of(match, wanted, train_only)
            else:
                files[match] = "" if is_named else _why_not_data(Path(match.name))
        if all(files.values()):
            examples = "".join(f" Left out {path}: {cause}." for path, cause in list(files.items())[-3:])
            raise BsfError(f"{pattern} holds no {kind}.{examples}")
        taken |= {absolute(path): path for path, cause in files.items() if not cause}
        causes |= {path: cause for path, cause in files.items() if cause}
    with left_out.Counts() as counts:
        for path, cause in causes.items():
            if absolute(path) not in taken:
                counts.add("file", cause, str(path))
    for path in taken.values():
        if not is_remote(path) and not path.exists():
            raise BsfError(f"{path} is a link to a file that does not exist.")
    return list(taken.values())


def _files_of(folder: Path, wanted: Callable[[Path], bool], train_only: bool) -> dict[Path, str]:
    """Returns every file under a folder, with why it is left out, or "" if it is taken."""
    inside = {path: Path(*path.parts[len(folder.parts) :]) for path in sorted(files_under(folder))}
    causes = {}
    for path, relative in inside.items():
        causes[path] = _why_not_data(relative)
        if not causes[path] and not wanted(path):
            causes[path] = "its suffix is not one that is read"
    if train_only:
        data = {path: inside[path] for path, cause in causes.items() if not cause}
        dataset_dicts = {relative.parent for relative in inside.values() if relative.name == "dataset_dict.json"}
        others = _other_splits(data.values(), dataset_dicts)
        causes |= {path: _NOT_TRAIN for path, relative in data.items() if others & {relative, *relative.parents}}
    return causes


def _why_not_data(relative: Path) -> str:
    name = uncompressed_name(relative)
    if any(part.startswith(".") for part in relative.parts):
        return "hidden"
    if _ABOUT_THE_DATA.fullmatch(name) or relative.parent.name.lower() in _LICENCE_FOLDERS:
        return "a README, a licence or metadata"
    if _DATASETS_CACHE.fullmatch(name):
        return "a cache of the datasets library"
    return ""


def _other_splits(files: Collection[Path], dataset_dicts: set[Path]) -> set[Path]:
    """Returns the files and folders that lie beside a train split, and are named like it.

    `wiki.test.raw` or `test.raw` beside `wiki.train.raw` is one. `blood-test.txt` beside `night-train.txt` is not.
    An everyday word, such as "testing", names a split only where all that lies beside it is a split too.
    """
    trains = set()
    others = {}
    paths = {*files, *(folder for file in files for folder in file.parents[:-1])}
    matches = {path: _SPLIT.match(path.name.lower()) for path in paths}
    mixed_folders = {path.parent for path, match in matches.items() if not match}
    for path, match in matches.items():
        if match and match["split"] in _EVERYDAY_WORDS and path.parent in mixed_folders:
            match = None
        if path.parent in dataset_dicts:  # all of its folders are splits
            before = after = ""
        elif match and suffix_of(path) != ".md":  # a page of Markdown is a document, whatever its title
            before, after = (re.sub(r"[\W\d_]", "", words) for words in match.group("before", "after"))
        else:
            continue
        if match and match["split"] in ("train", "training"):
            trains |= {(path.parent, before, after), (path.parent, "", after)}
        else:
            others[path] = path.parent, before, after
    return {path for path, likeness in others.items() if likeness in trains}

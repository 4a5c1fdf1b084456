"""Downloads from the Hugging Face Hub, and the commit that a local copy came from."""

import re
from pathlib import Path

from bsf_jax import downloads

_COMMIT = re.compile(r"[0-9a-f]{40}")


def download(name: str, patterns: list[str], revision: str | None) -> Path:
    """Returns the cache's folder for a model, once it holds the files that match the patterns."""
    return downloads.download(name, patterns, revision, f"The model {name} is no local folder")


def recorded_commit(folder: Path) -> str:
    """Returns the commit that a cache's snapshot, `hf download --local-dir` or `git clone` recorded, or ""."""
    folder = folder.resolve()
    snapshot = folder.name if folder.parent.name == "snapshots" else ""
    downloaded = _text_of(folder / ".cache/huggingface/download/config.json.metadata").partition("\n")[0]
    return next(filter(_COMMIT.fullmatch, (snapshot, downloaded, _head_of(folder / ".git"))), "")


def _head_of(git: Path) -> str:
    """Reads git's files, since git itself refuses a clone that another user owns."""
    head = _text_of(git / "HEAD")
    if not head.startswith("ref: "):
        return head
    branch = head.removeprefix("ref: ")
    packed = (line.split()[0] for line in _text_of(git / "packed-refs").splitlines() if line.endswith(f" {branch}"))
    return _text_of(git / branch) or next(packed, "")


def _text_of(path: Path) -> str:
    return path.read_text(errors="replace").strip() if path.is_file() else ""

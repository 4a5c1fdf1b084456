"""Files of version 0.1 have no fingerprint. Their model is recognised by the commit that a local copy came from."""

import re
from pathlib import Path

_COMMIT = re.compile(r"[0-9a-f]{40}")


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

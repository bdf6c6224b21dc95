"""Finding a pretrained model's files, without touching the network once they are cached."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

from ovd_manifests.errors import UserError
from ovd_manifests.privacy import is_local_path, locate
from ovd_manifests.store import Store

LONGEST_WAIT = 86_400  # seconds. The Hub's client overflows on the huge ones that people set to mean no limit


def model_folder(
    name: str, patterns: Sequence[str], is_complete: Callable[[Path], bool], revision: str | None = None
) -> Path:
    """A folder of the user's, or a Hugging Face repository's files that match the patterns."""
    name = locate(name)
    if Path(name).is_dir():
        folder = Path(name).resolve()
    elif is_local_path(name):
        raise UserError(f"model '{name}' is not a folder on this machine")
    else:
        folder = _cached(name, revision)
        if not is_complete(folder):
            folder = _download(name, patterns, revision)
    if not is_complete(folder):
        raise UserError(f"model '{name}' lacks some of its files; expected {', '.join(patterns)}")
    return folder


def model_revision(folder: Path) -> str:
    """A repository's commit, or for a folder of the user's a digest of its files."""
    if folder.parent.name == "snapshots":
        return folder.name
    store = Store(folder)
    files = sorted(path.name for path in folder.iterdir() if path.is_file())
    return hashlib.sha256(repr([(name, store.file_info(name).sha256) for name in files]).encode()).hexdigest()


def _cached(repository: str, revision: str | None) -> Path:
    """Where the cache keeps this revision; the folder may not exist."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    main = root / "refs" / "main"
    return root / "snapshots" / (revision or (main.read_text().strip() if main.is_file() else "none"))


def _download(repository: str, patterns: Sequence[str], revision: str | None) -> Path:
    from huggingface_hub import constants, snapshot_download

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT)
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's and its HTTP client's errors share no base class
        raise UserError(
            f"model '{repository}' is not a folder, is not cached, and cannot be downloaded from "
            f"huggingface.co: {str(error).strip().splitlines()[0]}"
        ) from None

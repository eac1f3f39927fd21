"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Protocol

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import note
from sparkport.runtime.text import read_json

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

_LFS_POINTER = b"version https://git-lfs"


class Files(Protocol):
    location: str
    commit: str | None
    """The Hub commit that the files come from, once one of them has been found."""

    def find(self, name: str, *, optional: bool = False) -> Path | None:
        """Return the file, downloaded if need be, or None where the checkpoint has no such file.

        While the Hub cannot be reached, an `optional` file that is not in the cache counts as absent.
        """

    def names(self, folder: str = "") -> list[str]:
        """Return the files in `folder`, as far as they can be listed."""


class Folder:
    commit: str | None = None

    def __init__(self, path: Path) -> None:
        self._path = path
        self.location = str(path)

    def find(self, name: str, *, optional: bool = False) -> Path | None:
        path = self._path / _inside(name, self.location)
        return refuse_pointer(path) if path.is_file() else None

    def names(self, folder: str = "") -> list[str]:
        return sorted(path.name for path in (self._path / folder).glob("*") if path.is_file())


class HubRepository:
    """A repository on the Hub. Every file comes from the commit of the first, so a push cannot mix two versions."""

    def __init__(self, repository: str, revision: str | None = None) -> None:
        self.location = repository
        self.commit: str | None = None
        self._revision = revision
        self._cached: Folder | None = None
        self._unreachable = False

    def find(self, name: str, *, optional: bool = False) -> Path | None:
        from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache

        _inside(name, self.location)
        if self.commit and (known := try_to_load_from_cache(self.location, name, revision=self.commit)):
            return Path(known) if isinstance(known, str) else None
        if optional and (self._unreachable or is_offline_mode()):
            return None
        try:
            path = Path(hf_hub_download(self.location, name, revision=self.commit or self._revision))
        except Exception as error:  # the client lets through the errors of its transports
            status = _status(error)
            # Mirrors do not say whether the file or the model is missing, so go by an earlier download.
            if status == 404 and (self.commit or self.names()):
                return None
            if optional and status is None:
                self._unreachable = True
                note(f"Cannot fetch {name} ({_reason(error)}). Going on with the cached files of {self.location}.")
                return None
            raise self._failure(name, error) from None
        snapshot = path.parents[name.count("/")]
        self.commit, self._cached = snapshot.name, Folder(snapshot)
        return path

    def names(self, folder: str = "") -> list[str]:
        from huggingface_hub import list_repo_files

        prefix = f"{folder}/" if folder else ""
        if not self._unreachable:
            with suppress(Exception):  # offline, or behind a mirror that lists nothing, the cache must do
                listed = list_repo_files(self.location, revision=self.commit or self._revision)
                return sorted(name.removeprefix(prefix) for name in listed if name.startswith(prefix))
        return self._cached.names(folder) if self._cached else []

    def _failure(self, name: str, error: BaseException) -> SparkportError:
        status = _status(error)
        if status in (401, 403):
            why = f"access was refused (HTTP {status}). Check the id, and run `hf auth login` if the model is gated"
        elif status == 404 and self._revision and not self.commit:
            why = f"there is no such model, or it has no revision {self._revision!r} (HTTP 404). Check --revision"
        elif status == 404:
            why = "there is no such file or model (HTTP 404), and no folder of that name. Check the name"
        elif status:
            why = f"the server answered HTTP {status}. Try again later"
        else:
            why = f"{_reason(error)}. Check the connection and the disk space"
        return SparkportError(
            f"Cannot download {name} of {self.location} from Hugging Face: {why}. "
            "Or pass a folder that holds the model: --model FOLDER."
        )


def open_files(name: str, revision: str | None = None, what: str = "model") -> Files:
    """Open a folder, or else a Hugging Face repository."""
    path = absolute(name)
    if name and path.is_dir():
        return Folder(path)
    if path.is_file():
        kind = ", and not a GGUF one" * (what == "model")
        raise SparkportError(f"{path} is a file{kind}. Pass the {what}'s folder: {path.parent}")
    if not HUB_ID.fullmatch(name):
        raise SparkportError(
            f"There is no folder or file {name!r}, and it is not a Hugging Face id (owner/name). Check the path."
        )
    return HubRepository(name, revision)


def absolute(path: str | Path) -> Path:
    # Links stay unresolved: in the Hub's cache they lead to nameless blobs, away from their neighbours.
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _status(error: BaseException) -> int | None:
    responses = (getattr(fault, "response", None) for fault in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def _reason(error: BaseException) -> str:
    cause = error.__cause__ or error
    return str(cause).partition("\n")[0].rstrip(".") or type(cause).__name__


def read_object(files: Files, name: str) -> dict[str, Any]:
    """Read a JSON object from a file, or return an empty one if the checkpoint lacks that file."""
    path = files.find(name, optional=True)
    content = read_json(path) if path else {}
    if not isinstance(content, dict):
        raise SparkportError(f"{path} does not hold a JSON object. Fetch it again.")
    return content


def refuse_pointer(path: Path) -> Path:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise SparkportError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    if start == _LFS_POINTER:
        raise SparkportError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return path


def _inside(name: str, location: str) -> str:
    # Links are followed, since the Hub's cache is made of them; only the name must stay inside.
    paths = (PurePosixPath(name), PureWindowsPath(name))
    if not name.isprintable() or len(name.encode()) > 255 or any(path.anchor or ".." in path.parts for path in paths):
        raise SparkportError(f"{location} refers to {name!r}, which is not a file inside it. Fetch the model again.")
    return name

"""The user's AI Hub account: calls that cannot leak its token, and what it already holds."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from sparkport.runtime.errors import BackendError, SparkportError
from sparkport.runtime.files import cache_entry, key_of, write_text
from sparkport.runtime.progress import note

_RECORD_VERSION = 1


class Account:
    def __init__(self) -> None:
        try:
            import qai_hub
        except ImportError:
            raise BackendError("aihub:// needs Qualcomm's client. Run `pip install 'sparkport[aihub]'`.") from None
        self._unknown = qai_hub.UserError
        try:
            self.client: Any = qai_hub.Client()
            self._token, self._url = self.client.config.api_token, self.client.config.api_url
        except Exception:  # a parser's error would quote the file, token and all
            raise BackendError(
                "The AI Hub client has no valid configuration. Run `qai-hub configure --api_token TOKEN` "
                "with the token from your account's page."
            ) from None
        self.client.set_verbose(False)

    @contextmanager
    def calling(self, doing: str) -> Iterator[None]:
        """Send the client's prints to standard error, and hide the token in them and in its errors."""
        try:
            with redirect_stdout(_Notes(self._hide)):
                yield
        except SparkportError as error:
            raise BackendError(self._hide(str(error))) from None
        except Exception as error:  # the client lets its libraries' errors through
            raise BackendError(self._hide(f"AI Hub could not {doing}: {error}")) from None

    def record(self, *key: object) -> Path:
        """Return the file that keeps the id of an upload or a job."""
        return cache_entry("aihub", key_of(_RECORD_VERSION, self._url, *key))

    def once(self, record: Path, fetch: Callable[[str], Any], create: Callable[[], str]) -> Any:
        """Fetch what the record names, or create it if the account no longer has it."""
        if record.exists():
            with suppress(self._unknown):
                return fetch(record.read_text())
        write_text(record, identifier := create())
        return fetch(identifier)

    def _hide(self, text: str) -> str:
        return text.replace(self._token, "[token]") if self._token else text


class _Notes(io.StringIO):
    def __init__(self, hide: Callable[[str], str]) -> None:
        self._hide = hide

    def write(self, text: str) -> int:
        if text.strip():
            note(self._hide(text.rstrip()))
        return len(text)


def ask_to_upload() -> None:
    if os.environ.get("SPARKPORT_AIHUB_UPLOAD") == "yes":
        return
    warning = "aihub:// uploads what it runs, weights and inputs included, to your account at Qualcomm."
    if sys.stdin and sys.stdin.isatty():
        note(f"{warning} Go on? [y/N]")
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    raise SparkportError(f"{warning} Nothing was uploaded. To agree, set SPARKPORT_AIHUB_UPLOAD=yes.")

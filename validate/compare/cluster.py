"""Run a comparison's tasks on a Dask cluster whose workers share a folder."""

import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from sparkport import __version__
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import HIDDEN, write_text
from sparkport.runtime.progress import note, track

T = TypeVar("T")
R = TypeVar("R")

_CONNECT_SECONDS = 10


def run_on_cluster(
    address: str, folder: Path, run: Callable[[T], R], tasks: Sequence[T], lost: Callable[[T, str], R]
) -> list[R]:
    """Run the tasks and return their results. `lost` makes the result of a task that Dask gave up on."""
    try:
        import distributed
    except ModuleNotFoundError:
        raise SparkportError("--cluster needs Dask. Install it with: pip install 'sparkport[cluster]'") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SparkportError(
            f"There is no Dask scheduler at {address} ({error}). Pass the address that `dask scheduler` printed."
        ) from None
    token = folder / f"{HIDDEN}{secrets.token_hex(8)}"
    with client:
        write_text(token, "")
        try:
            _check_workers(client, token)
            futures = [client.submit(_run_checked, token, __version__, run, task, pure=False) for task in tasks]
            finished = distributed.as_completed(futures, loop=client.loop)
            for _ in track(futures, "Bundles"):
                next(finished)
            return [_result(future, task, lost) for future, task in zip(futures, tasks, strict=True)]
        finally:
            token.unlink(missing_ok=True)


def _check_workers(client: Any, token: Path) -> None:
    outcomes = client.run(_check_worker, token, __version__, on_error="return")
    for worker, outcome in outcomes.items():
        if isinstance(outcome, SparkportError):
            raise SparkportError(f"{worker}: {outcome}")
        if outcome is not None:
            raise SparkportError(f"{worker} cannot run sparkport ({outcome!r}). Install version {__version__} on it.")
    if not outcomes:
        note("The cluster has no workers yet. Waiting for one.")


def _check_worker(token: Path, version: str) -> None:
    if version != __version__:
        raise SparkportError(f"A worker has sparkport {__version__}, not {version}. Install the same on all.")
    if not token.exists():
        raise SparkportError(f"A worker does not see {token.parent}. Choose an --out that all have at the same path.")


def _run_checked(token: Path, version: str, run: Callable[[T], R], task: T) -> R:
    _check_worker(token, version)  # it may have joined since the first check
    return run(task)


def _result(future: Any, task: T, lost: Callable[[T, str], R]) -> R:
    try:
        return future.result()
    except Exception as error:  # such as a task that ran each of its workers out of memory
        return lost(task, f"The cluster could not finish it: {str(error) or type(error).__name__}")

"""From flags to the rungs that `bisect`, `stages` and `report` run."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from models.checkpoint import Checkpoint
from runtime.bundle import Bundle
from runtime.chips import find_chip
from runtime.errors import SparkportError
from runtime.files import check_writable
from sparkport.backend import backend_for
from validate.bisect.findings import Bisection
from validate.bisect.search import bisect
from validate.source import find_source
from validate.stages.ladder import Ladder
from validate.stages.prompt import TOKENS, choose_tokens, every_graph, past_window
from validate.stages.rungs import REFERENCES, height

Source = Callable[[], Checkpoint]


def source_opener(bundle: Bundle, model: str | None, config: Path | None, weights: Path | None) -> Source:
    """A model that is named is checked at once; the manifest's only when it is needed."""
    opener = cache(partial(find_source, bundle, model, config, weights))
    if model or config or weights:
        opener()
    return opener


def check_new_folder(folder: Path) -> None:
    check_writable(folder / "file")
    if folder.exists() and any(folder.iterdir()):
        raise SparkportError(f"{folder} is not empty, so it is left alone. Name a new folder.")


def check_rungs(soc: str | None, *names: str) -> None:
    if soc:
        find_chip(soc)
    for name in names:
        if height(name) > height("qnn") and "://" not in name:
            raise SparkportError(f"Unknown rung {name!r}. Use reference, bf16, float, cpu, qnn or a device's address.")


def run_bisection(
    bundle: Bundle,
    source: Source,
    backend: str = "cpu",
    against: str | None = None,
    soc: str | None = None,
    prompt: str | None = None,
    count: int | None = None,
    narrow: bool | None = None,
    bf16: bool = False,
    save: Path | None = None,
    trust_remote_code: bool = False,
) -> Bisection:
    against = against or ("cpu" if height(backend) > height("cpu") else "reference")
    check_rungs(soc, backend, against)
    near, far = sorted([against, backend], key=height)
    if near == far or far in REFERENCES:
        raise SparkportError(
            f"There is no graph to judge between {backend} and {against}. Name two rungs, such as --backend cpu "
            "--against reference; --bf16 adds the error of a bf16 run."
        )
    # The host makes the masks, so two runs of the same bundle cannot differ in their windows.
    tokens = choose_tokens(bundle, prompt, count, past_window(bundle) if height(near) < height("cpu") else TOKENS)
    if narrow is None:
        narrow = height(far) > height("cpu") and sum(bool(part.layer_range) for part in bundle.manifest.slices) > 1
    open_backend = partial(backend_for, bundle, soc=soc)
    with Ladder(bundle, tokens, every_graph, open_backend, source, trust_remote_code) as ladder:
        return bisect(ladder, far, near, narrow=narrow, bf16=bf16, save=save)

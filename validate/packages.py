"""`eval` and `bench` for a package, which runs in genai through its Python client."""

import time

import numpy as np

from sparkport.calibration.data.corpus import find_passages
from sparkport.export.genai.package import Package
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.task import Generation
from sparkport.runtime.package.model import PackageModel
from sparkport.runtime.progress import track
from sparkport.validate.bench import PROMPT_TOKENS, Benchmark
from sparkport.validate.gate.origin import find_origin
from sparkport.validate.held_out import calibration_passages, held_out_corpus
from sparkport.validate.result import Result
from sparkport.validate.saved_reference import SavedReference
from sparkport.validate.scores import Evaluation, score_blocks

_ANSWER_TOKENS = 16


def described(opened: Bundle) -> Bundle:
    """Return a package's own bundle where that is available, since only the bundle knows the path of its source."""
    return (isinstance(opened, Package) and find_origin(opened.record, None)) or opened


def score_package(model: PackageModel, saved: SavedReference, windows: int | None) -> Evaluation:
    """Score a package. The text before a window runs as a prompt, and the window through the graphs of an answer."""
    package, position = model.bundle, saved.header.position
    package.check_fits(saved.windows.shape[1], "A window")
    texts = enumerate(track(saved.windows[:windows].tolist(), "Scoring in genai"))
    blocks = ((number, *block) for number, text in texts for block in model.blocks(text, position))
    result = score_blocks(saved, blocks, Result.origin(package, model.device))
    passages = calibration_passages(described(package))
    shared = find_passages(saved.windows[:windows].ravel().tolist(), passages)
    flattered = len(shared) >= min(2, len(passages)) > 0
    return result.replace(graph="draft" if package.settings.draft else "decode", calibration_text=flattered)


def time_package(package: Package, backend: str, soc: str | None, runs: int, prompt_tokens: int | None) -> Benchmark:
    """Time whole answers to held-out text, speculation included. genai gives no times for single graphs."""
    settings, source = package.settings, package.manifest.source
    length = prompt_tokens or min(PROMPT_TOKENS, settings.chunk or 1, settings.context - 2)
    if length > settings.context - 2:
        raise SparkportError(f"--prompt-tokens is {length}, and there is room for {settings.context - 2}. Lower it.")
    text = held_out_corpus([], package.tokenizer, package.spec.vocab, (runs + 1) * length).tokens
    started, reports = time.perf_counter(), list[Generation]()
    with package.load(backend, soc) as model:
        loading = time.perf_counter() - started
        for prompt in track(np.resize(text, (runs + 1, length)), "Generating"):
            prompt[0] = (len(reports) + 3) % model.vocab  # so that none of the last prompt is reused
            list(model.generate_tokens(prompt, _ANSWER_TOKENS))
            assert model.last is not None
            reports.append(model.last)
    reports = reports[1:]  # the first loads the context
    first, tokens = float(np.median([r.prefill_seconds for r in reports])), sum(len(r.tokens) - 1 for r in reports)
    passes, seconds = sum(r.draft_passes + r.decode_passes for r in reports), sum(r.decode_seconds for r in reports)
    return Benchmark(
        model=source.name,
        recipe=settings.recipe,
        random_weights=source.random,
        context=settings.context,
        **model.device.model_dump(),
        load_seconds=loading,
        rates_from="generation",
        prompt_tokens=length,
        first_token_seconds=first,
        prefill_tokens_per_second=length / first,
        decode_tokens_per_second=tokens / seconds if passes else 0,
        tokens_per_pass=tokens / passes if passes else None,
        graphs=(),
    )

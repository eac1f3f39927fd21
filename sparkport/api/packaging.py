"""Make the folder that an app ships."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from sparkport import __version__
from sparkport.api.arguments import Count, File, path, public
from sparkport.api.outputs import guard_outputs
from sparkport.export.genai import record as records
from sparkport.export.genai.layout import PackageLayout
from sparkport.export.genai.record import Format, GateSummary, PackageRecord
from sparkport.export.genai.speculative.opening import opening_tokens
from sparkport.export.genai.writer import PACKAGE, write_package
from sparkport.runtime.backends.qnn import require_qnn
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.legacy.second_tokens import second_tokens
from sparkport.runtime.npu.chips import Chip, find_chip
from sparkport.runtime.npu.compiler import check_bundle_runs
from sparkport.runtime.progress import note
from sparkport.runtime.publishing import check_destination
from sparkport.runtime.text import read_json
from sparkport.validate.gate.genai.rounding import embedding_kl
from sparkport.validate.gate.verdict import read_verdict


class Packaged(PackageRecord):
    package: str


@public
def package(
    bundle: File,
    *,
    out: File,
    format: Format = "genai",
    soc: str | None = None,
    cpu: bool = False,
    context: Count | None = None,
    embedding_bits: Literal[8] | None = None,
    share_weights: bool = True,
    system: str | None = None,
    tools: File | list[Any] | None = None,
) -> Packaged:
    """Write what one chip needs: a folder for onnxruntime-genai, or a bundle that is cut down."""
    opened, folder = Bundle(bundle), path(out)
    opened.require_whole()
    opened.require_weights()
    chip, manifest = _chip(opened, soc, cpu), opened.manifest
    if format == "genai":
        context = PackageLayout(opened, context).context
    elif context or not share_weights:
        raise SparkportError("--context and --no-share-weights are for genai. Leave them out with --format bundle.")
    contexts = _client_contexts(opened, context, chip) if context else ()
    opening = _opening(opened, contexts, system, tools) if system is not None or tools is not None else []
    guard_outputs(folder=folder, inputs=[bundle, tools if isinstance(tools, File) else None])
    check_destination(folder, PACKAGE)
    if records.is_package(folder):
        records.read_record(folder)  # one of a later format is not replaced
    stored_bits = 8 * opened.embedding.itemsize
    plan = PackageRecord(
        kind=format,
        sparkport_version=__version__,
        source=records.without_paths(manifest.source),
        spec=manifest.spec,
        settings=manifest.settings.replace(soc=chip.key if chip else None),
        calibration=manifest.calibration and manifest.calibration.replace(passages=()),
        chat=manifest.chat,
        bundle_sha256=opened.sha256,
        bundle_format_version=manifest.format_version,
        graphs_key=records.graphs_key(opened),
        bundle_verdict=gate_summary(opened.folder, opened.sha256),
        soc=chip.key if chip else None,
        shared_weights=bool(chip and chip.shares_weights and share_weights and len(opened.keys) > 1),
        context=context or opened.settings.context,
        client_contexts=contexts,
        opening_tokens=len(opening),
        first_token=manifest.first_token,
        second_tokens=second_tokens(opened) if chip or format == "genai" else None,
        embedding_bits=embedding_bits or stored_bits,
        embedding_kl=embedding_kl(opened) if embedding_bits and embedding_bits < stored_bits else None,
    )
    if chip and not chip.shares_weights and len(opened.keys) > 1:
        note(f"The {chip.name} cannot share weights between graphs, so each binary has its own.")
    record = write_package(opened, plan, opening, folder)
    if record.npu_memory and not record.npu_memory.fits:
        note(f"Warning: {record.npu_memory.advice}")
    return Packaged(**dict(record), package=str(folder))


def _client_contexts(bundle: Bundle, longest: int, chip: Chip | None) -> tuple[int, ...]:
    """Choose the clients' contexts. A chip that cannot share weights gets one, as each graph would hold them again."""
    if bundle.manifest.first_token is not None:
        note("This bundle is of an older format. Build it again to get the clients, speculation and rewinding too.")
        return ()
    contexts = sorted({key.context for key in bundle.keys.values() if key.context <= longest})
    return tuple(contexts[-1:] if chip and not chip.shares_weights else contexts)


def _opening(bundle: Bundle, contexts: Sequence[int], system: str | None, tools: File | list[Any] | None) -> list[int]:
    if not contexts:
        raise SparkportError("--system and --tools are for a genai package of a bundle that this version built.")
    if bundle.spec.hybrid:
        raise SparkportError(
            "A model with a recurrent state cannot store a system prompt. Leave out --system and --tools."
        )
    tokenizer, offered = bundle.require_tokenizer(), read_json(path(tools)) if isinstance(tools, File) else tools
    if tools is not None and not offered:
        raise SparkportError("--tools has no tool in it. Give a JSON list of tools in OpenAI's form.")
    tokens = opening_tokens(tokenizer, system, offered)
    unstored = "This model's chat template puts no {} before the first question. Leave out {}."
    if offered and tokens == opening_tokens(tokenizer, system, None):
        raise SparkportError(unstored.format("tools", "--tools"))
    if system is not None and tokens == opening_tokens(tokenizer, f"{system}?", offered):
        raise SparkportError(unstored.format("system message", "--system"))
    if len(tokens) >= contexts[-1]:
        raise SparkportError(f"The system prompt has {len(tokens)} tokens, and the context {contexts[-1]}. Shorten it.")
    return tokens


def _chip(bundle: Bundle, soc: str | None, cpu: bool) -> Chip | None:
    if cpu and soc:
        raise SparkportError("--cpu and --soc ask for two different packages. Pass one or the other.")
    if cpu:
        return None
    if (name := soc or bundle.settings.soc) is None:
        raise SparkportError(f"{bundle.folder} was built for no chip. Name one, such as --soc 8elite, or pass --cpu.")
    check_bundle_runs(bundle, chip := find_chip(name))
    require_qnn()
    return chip


def gate_summary(folder: Path, sha256: str) -> GateSummary | None:
    found = read_verdict(folder, sha256)
    if found.status == "not gated":
        return None
    summary = f"{found.status.capitalize()}. {found.reason}"
    return GateSummary(passed=found.status == "passed", summary=summary, not_checked=found.not_checked)

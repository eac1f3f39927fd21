"""The files that a package carries for an app: a client in each language, their configs, and their description."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sparkport.export.genai.layout import PackageLayout
from sparkport.export.genai.pipeline import CLIENT_LENGTH, Pipelines
from sparkport.export.genai.reading import reading_of
from sparkport.export.genai.speculative.drafting import guess
from sparkport.export.genai.speculative.opening import Opening
from sparkport.export.genai.speculative.protocol import REQUEST, SAID, Request
from sparkport.export.genai.speculative.stages import stages
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.manifest import Manifest
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import PACKAGE
from sparkport.runtime.generate.draft_table import DraftTable
from sparkport.runtime.generate.grammar import SPACING
from sparkport.runtime.generate.options import Options
from sparkport.runtime.language.markup import spelling
from sparkport.runtime.language.tokenizer import ChatFormat, Tokenizer
from sparkport.runtime.schema import Record

DESCRIPTION = "sparkport_client.json"
CLIENTS = ("sparkport_client.py", "SparkportClient.kt", "SparkportClient.cs")
# A client gives genai a long prompt in pieces of about so many tokens, between which it can be cancelled.
_PIECE = 512


def config_name(context: int) -> str:
    return f"client_config_{context}.json"


class ClientDescription(Record):
    """The facts that a client needs about the model, beside its `Reading`. `defaults` are the model's own."""

    format_version: int = 1
    soc: str | None
    contexts: list[int]
    fields: list[str] = list(Request.model_fields)
    defaults: list[float]
    request_size: int = REQUEST
    said_size: int = SAID
    piece: int
    most_tokens: int = CLIENT_LENGTH // 2
    """A client replaces a generator that has been given more tokens than this, padding included."""
    stop: Sequence[int]
    opening: Sequence[int]
    spacing: dict[str, Any] = SPACING


def write_clients(
    pipelines: Pipelines,
    layouts: Sequence[PackageLayout],
    manifest: Manifest,
    opening: Opening,
    data: DataFile,
    soc: str | None,
) -> None:
    folder, bundle, chunk = data.path.parent, layouts[0].bundle, layouts[0].prompt.tokens
    guessing = guess(layouts[0], DraftTable.of(bundle), data)
    for layout in layouts:
        pipelines.write_overlay(config_name(layout.context), layout, stages(layout, manifest, opening, guessing, data))
    description = ClientDescription(
        soc=soc,
        contexts=[layout.context for layout in layouts],
        defaults=list(Request(**_sampling(manifest.chat)).model_dump().values()),
        piece=chunk * max(1, _PIECE // chunk),
        stop=manifest.chat.stop,
        opening=opening.tokens,
    ).model_dump()
    if tokenizer := bundle.tokenizer:
        description |= reading_of(tokenizer.dialect).model_dump() | _of_tokenizer(tokenizer)
    (folder / DESCRIPTION).write_bytes(json.dumps(description).encode())
    for name in CLIENTS:
        shutil.copyfile(PACKAGE / "clients" / name, folder / name)


def _of_tokenizer(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the tokens that an answer does not show, and whether to put text in NFC, which genai does not."""
    added, shown = json.loads(tokenizer.tokenizer_json)["added_tokens"], spelling(tokenizer.dialect)
    hidden = {token["id"] for token in added if token["special"] and token["content"] not in shown}
    composed = tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")
    return {"hidden": sorted(hidden | set(tokenizer.chat.stop)), "composed": composed}


def _sampling(chat: ChatFormat) -> dict[str, Any]:
    """Return the sampling options of the model's generation_config.json."""
    with suppress(SparkportError):
        options = Options.of(chat.generation, generation_config=True)
        return options.model_dump(include=set(Request.model_fields), exclude_none=True)
    return {}

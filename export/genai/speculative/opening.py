"""The cache of a fixed system prompt, computed once so that no chat has to run it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sparkport.export.genai.layout import PackageLayout
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.engine.engine import Engine
from sparkport.runtime.generate.prefixes import shared_length
from sparkport.runtime.language.messages import Conversation, Objects
from sparkport.runtime.language.prompt import chat_prompt
from sparkport.runtime.language.tokenizer import Tokenizer


@dataclass(frozen=True)
class Opening:
    """A stored system prompt. `entries` are the codes [1, heads, tokens, size] of each cache, by its stage."""

    tokens: Sequence[int] = ()
    entries: Tensors = field(default_factory=dict)


def opening_tokens(tokenizer: Tokenizer, system: str | None, tools: Objects) -> list[int]:
    """Return what every chat with this system message and these tools starts with, whatever its first question."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    chats = (Conversation.of([*opening, {"role": "user", "content": text}], tools) for text in ("Hello", "42"))
    one, other = (
        chat_prompt(tokenizer, chat, {"add_generation_prompt": True, "enable_thinking": True}) for chat in chats
    )
    return one[: shared_length(one, other)]


def run_opening(layout: PackageLayout, tokens: Sequence[int]) -> Opening:
    """Run the tokens through the prefill graphs on the CPU, and keep even the entries that a window would drop."""
    bundle, key, chunks = layout.bundle, layout.prompt, defaultdict[str, list[Array]](list)
    if not tokens:
        return Opening()
    ports = {bundle.graph(part, key): part.graphs[key.name].outputs for part in layout.slices}
    with CpuBackend() as cpu:

        def run(graph: Graph, feeds: Sequence[Tensors]) -> list[Tensors]:
            [outputs] = results = cpu.run(graph, feeds)
            for name, codes in outputs.items():
                chunks[ports[graph][name].stage].append(codes)
            return results

        Engine(bundle, run, keys=[key.name]).forward(tokens, "none")
    return Opening(tokens, {c.stage: np.concatenate(chunks[c.stage], 2)[:, :, : len(tokens)] for c in layout.caches})

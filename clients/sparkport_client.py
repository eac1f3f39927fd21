"""Chat with a sparkport package in stock onnxruntime-genai. Copy this file into your app.

client = Client("package")
for part in client.chat(messages):
    print(part.text, end="")
messages.append(client.answer)
"""

import json
import os
import random
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # genai reads this as it loads

import onnxruntime_genai as og

Json = Mapping[str, Any]


class Part(NamedTuple):
    """A piece of an answer. Its `kind` is "thought", "text" or "call"; a call is in OpenAI's form."""

    kind: str
    text: str = ""
    call: Json | None = None


class Client:
    """One model and its cache. It gives one answer at a time, and only `cancel` may come from another thread."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)
        self.about = json.loads((self._folder / "sparkport_client.json").read_bytes())
        if self.about["format_version"] != 1:
            raise ValueError(f"{folder} is for another version of this client. Use the copy in that folder.")
        if self.about["soc"]:
            _register_qnn()
        self.request, self._said = np.zeros(self.about["request_size"]), np.zeros(self.about["said_size"], np.int32)
        self.answer: dict[str, Any] = {}
        """The latest answer, as the message to add to the conversation."""
        self.finish = ""
        """Why the latest answer ended: "stop", "max_tokens", "context" or "cancelled"."""
        self.prompt_tokens = self.reused_tokens = self.dropped_messages = self.passes = self.context = self._turn = 0
        self._cancelled = self._guided = False
        self._load(self.about["contexts"][0])
        self._tokenizer: Any = None

    def chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] = (),
        schema: Json | None = None,
        thinking: bool = True,
        max_tokens: int | None = None,
        **sampling: float,
    ) -> Iterator[Part]:
        """Stream the answer to messages in OpenAI's form. The oldest turns are left out if they do not fit."""
        about, longest = self.about, self.about["contexts"][-1]
        room = longest - min(max_tokens or longest, longest // 4)
        starts = [at for at, message in enumerate(messages) if message["role"] == "user"] or [0]
        for start in starts:
            text, prompt = self.encode([*messages[: starts[0]], *messages[start:]], tools, thinking and schema is None)
            self.dropped_messages = start - starts[0]
            if len(prompt) <= room:
                break
        grammar = None if schema is None else "start: %json " + json.dumps({"x-guidance": about["spacing"], **schema})
        raw = about["thought_open"] if schema is None and re.search(about["opened"], text) else ""
        stream, shown = self.tokenizer.create_stream(), {"thought": "", "text": ""}

        def news(*parts: str) -> Iterator[Part]:
            for kind, whole in zip(shown, parts, strict=True):
                if len(whole) > len(shown[kind]):
                    piece, shown[kind] = whole[len(shown[kind]) :], whole
                    yield Part(kind, piece)

        for tokens in self.steps(prompt, max_tokens, grammar, **sampling):
            raw += "".join(stream.decode(token) for token in tokens if token not in about["hidden"])
            thought, said = self._split(re.sub(about["unfinished"], "", raw))
            held = re.search(about["calling"], said) if tools else None
            yield from news(thought, said[: held.start() if held else None].rstrip())
        thought, said, calls = self.read(raw, tools if schema is None else ())
        self.answer = {"role": "assistant", "content": said}
        self.answer |= {key: value for key, value in (("reasoning_content", thought), ("tool_calls", calls)) if value}
        yield from news(thought, said)
        yield from (Part("call", call=call) for call in calls)

    def cancel(self) -> None:
        """End the answer after the pass that is running."""
        self._cancelled = True

    def close(self) -> None:
        self.generator: Any = None
        self._model: Any = None
        self.context, self._cached = 0, list[int]()

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            self._tokenizer = og.Tokenizer(str(self._folder))
            self._tokenizer.update_options(skip_special_tokens="false")
        return self._tokenizer

    def encode(self, messages: Sequence[Json], tools: Sequence[Json], thinking: bool) -> tuple[str, list[int]]:
        """Return a chat's prompt and its tokens. A mark breaks up each control token that a user or a tool wrote."""

        def safe(x: Any, role: str) -> Any:
            if isinstance(x, str):
                return re.sub(self.about["control"].get(role, "(?!)"), lambda m: m[0][0] + "\ufdd0" + m[0][1:], x)
            if isinstance(x, Mapping):
                parsed = {"arguments": json.loads(x["arguments"] or "{}")} if type(x.get("arguments")) is str else {}
                return {key: safe(value, role) for key, value in {**x, **parsed}.items()}
            return [safe(item, role) for item in x] if isinstance(x, list | tuple) else x

        turns = [safe(message, message["role"]) for message in messages]
        turns.append({"role": "sparkport", "variables": {"tools": safe(tools, "tool"), "enable_thinking": thinking}})
        text = self.tokenizer.apply_chat_template(json.dumps(turns), add_generation_prompt=True)
        text = unicodedata.normalize("NFC", text) if self.about["composed"] else text
        return text, [int(token) for piece in text.split("\ufdd0") for token in self.tokenizer.encode(piece)]

    def steps(
        self, prompt: Sequence[int], max_tokens: int | None = None, grammar: str | None = None, **sampling: float
    ) -> Iterator[list[int]]:
        """Continue a list of tokens, and give those that each pass of the model adds."""
        about, text = self.about, list(prompt)
        lengths, options = about["contexts"], dict(zip(about["fields"], about["defaults"], strict=True))
        if unknown := sampling.keys() - options:
            raise ValueError(f"There is no sampling option {min(unknown)}.")
        if not 0 < len(text) <= lengths[-1]:
            raise ValueError(f"The prompt has {len(text)} tokens, and the context is {lengths[-1]}. Shorten it.")
        end, running = min(len(text) + (max_tokens or lengths[-1]), lengths[-1]), False
        options |= {"seed": random.getrandbits(31), "answer": len(text), **sampling}
        self.prompt_tokens, self.passes, self.finish, self._cancelled = len(text), 0, "", False
        while not self.finish:
            if running and len(text) < self.context:
                self._cached, self.passes = [], self.passes + 1
            else:  # a grammar cannot move to a longer context halfway, and a long chat stays where its cache is
                length = next(n for n in lengths if n >= (end if grammar else min(len(text) + 1, end)))
                self._load(self.context if self.context > length and 2 * len(text) > length else length)
                reused = self._run_prompt(text, grammar, options | {"end": min(end, self.context)})
                self.reused_tokens, running = self.reused_tokens if running else reused, True
                if len(self._cached) < len(text):
                    self.finish = "cancelled"
                    return
            self.generator.generate_next_token()
            tokens = [*self._said[3 : 3 + self._said[0]].tolist(), int(self.generator.get_next_tokens()[0])]
            text += tokens
            self._cached = text[:-1]
            if text[-1] in about["stop"] or len(text) >= end:
                enough = len(text) - len(prompt) == max_tokens
                self.finish = "stop" if text[-1] in about["stop"] else "max_tokens" if enough else "context"
            yield tokens
            self.finish = self.finish or "cancelled" * self._cancelled

    def _load(self, length: int) -> None:
        if length != self.context:
            self.close()
            config = og.Config(str(self._folder))
            config.overlay((self._folder / f"client_config_{length}.json").read_text("utf-8"))
            self._model, self.context = og.Model(config), length

    def _run_prompt(self, text: list[int], grammar: str | None, options: dict[str, float]) -> int:
        """Fill the cache with `text`, and return how many of its tokens were there already."""
        if grammar or self._guided or not self._cached or self.generator.token_count() > self.about["most_tokens"]:
            self._cached, self._guided, self.generator = [], bool(grammar), None
            params = og.GeneratorParams(self._model)  # never set max_length: genai would write past its buffer
            if grammar:
                params.set_guidance("lark_grammar", grammar)
                params.set_search_options(
                    do_sample=True,
                    temperature=options["temperature"],
                    top_k=max(0, int(options["top_k"])),
                    top_p=options["top_p"],
                    random_seed=int(options["seed"]) % 2**31,
                )
            self.generator = og.Generator(self._model, params)
            self.generator.set_model_input("request", self.request)
            self.generator.set_model_input("said", self._said)
        keep, stored = (_shared(text[:-1], known) for known in (self._cached, self.about["opening"]))
        if keep < len(self._cached):  # sliding windows reach back only so far
            keep = min(keep, int(self._said[2])) if min(keep, self._said[2]) >= self._said[1] else 0
        self._turn += 1
        options |= {"turn": self._turn, "keep": max(keep, stored), "stored": stored > keep, "choose": not grammar}
        self.request[: len(options)] = list(options.values())
        for at in range(max(keep, stored), len(text), piece := self.about["piece"]):
            self._cached = []  # until genai has answered, nobody knows what its cache holds
            self.generator.append_tokens(text[at : at + piece])
            self._cached = text[: at + piece]
            if self._cancelled:
                break
        return max(keep, stored)

    def read(self, raw: str, tools: Sequence[Json]) -> tuple[str, str, list[Json]]:
        """Return the thought, the text and the calls of a whole answer."""
        (thought, rest), said, calls = self._split(raw), "", list[Json]()
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        while rest and schemas:
            forms = (form for form in self.about["calls"] if form["tagged"] or not said.strip())
            found, after = next(filter(None, (_read_call(form, rest, schemas) for form in forms)), ([], rest[1:]))
            said, rest = said + ("" if found else rest[0]), after
            calls += [{"id": f"{random.getrandbits(36):09x}", "type": "function", "function": call} for call in found]
        return thought, said.rstrip() if calls else said + rest, calls

    def _split(self, raw: str) -> tuple[str, str]:
        found = re.search(self.about["thought"], raw)
        return (found[1], re.sub(self.about["dropped"], "", raw[found.end() :]).lstrip()) if found else ("", raw)


def _read_call(form: Json, text: str, schemas: Json) -> tuple[list[Json], str] | None:
    """Return the calls of one form that `text` starts with, and the text after them."""
    if not (opening := re.search(form["open"], text)):
        return None
    name, rest, value = opening[1], text[opening.end() :], None
    if form["argument"]:
        value, properties = {}, schemas.get(name, {}).get("properties") or {}
        while pair := re.search(form["argument"], rest):
            value[pair[1]], rest = _typed(pair[2], properties.get(pair[1]) or {}), rest[pair.end() :]
    for end in [] if form["argument"] else [bracket.end() for bracket in re.finditer(r"[}\]]", rest)]:
        with suppress(ValueError):
            quoted = re.sub(form["unquoted"], lambda m: json.dumps(m[2] if m[1] is None else m[1]), rest[:end])
            value, rest = json.loads(quoted), rest[end:]
            break
    found = [{"name": name, "arguments": value}] if name else value if isinstance(value, list) else [value]
    calls: list[Json] = [
        {"name": call["name"], "arguments": arguments}
        for call in found
        if isinstance(call, dict) and str(call.get("name")) in schemas
        if isinstance(arguments := call.get("arguments", call.get("parameters")), dict)
    ]
    closing = re.search(form["close"], rest)
    return (calls, rest[closing.end() :]) if closing and 0 < len(calls) == len(found) else None


def _typed(text: str, schema: Json) -> Any:
    """Parse an argument. Some families leave strings unquoted, so only the schema tells the number 7 from the text."""
    if not any("string" in str(choice.get("type")) for choice in (schema, *schema.get("anyOf", ()))):
        with suppress(ValueError):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    return text


def _shared(a: Sequence[int], b: Sequence[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@cache
def _register_qnn() -> None:
    import onnxruntime_qnn

    og.register_execution_provider_library(onnxruntime_qnn.EP_NAME, onnxruntime_qnn.get_library_path())

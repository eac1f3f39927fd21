"""The first tokens of a sequence, whose huge activations a quantised bundle's ranges leave out.

The usual first token's results are stored. Any other runs here, on the CPU, through the bundle's own weights with
float activations, and so does a token right after it for as long as that one would clip too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache

import numpy as np
import onnx
from onnxruntime import InferenceSession

from sparkport.runtime.backends.cpu.session import cpu_session, run_session
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.manifest import Slice
from sparkport.runtime.bundle.signature import input_stage
from sparkport.runtime.engine.carried import Carried
from sparkport.runtime.engine.state import SliceState, stored_entries
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.errors import SparkportError

LONGEST = 4
_REMEMBERED = 32


@dataclass(frozen=True)
class Opening:
    """`entries` are [heads, tokens, size] for each cache stage, in the checkpoint's basis."""

    tokens: int = 0
    entries: Tensors = field(default_factory=dict)
    logits: tuple[Array, ...] = ()


@dataclass(frozen=True)
class _Pass:
    """One token in float. `inputs` has, for each cache stage, the input of its layer."""

    entries: Tensors
    inputs: Tensors
    logits: Array
    clips: bool


class Opener:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._key = bundle, min(bundle.keys.values())
        self._sessions = cache(self._float_session)
        self._whole = lru_cache(_REMEMBERED)(self._compute)

    def __call__(self, tokens: Sequence[int]) -> Opening:
        """As many of `tokens` as must not go through the quantised graphs."""
        opening = Opening()
        for count in range(1, min(len(tokens), LONGEST) + 1) if self._bundle.manifest.first_token is not None else ():
            if (longer := self._whole(tuple(tokens[:count]))) is None:
                break
            opening = longer
        return opening

    def _compute(self, tokens: tuple[int, ...]) -> Opening | None:
        """None if the last token fits the graphs' ranges."""
        bundle, slices, first = self._bundle, self._bundle.manifest.slices, self._bundle.manifest.first_token
        assert first is not None
        if tokens == (first,):
            entries = {stage: values for part in slices for stage, values in stored_entries(bundle, part).items()}
            return Opening(1, entries, (bundle.table(slices[-1], "first_logits"),) if bundle.settings.head else ())
        if tokens in self._calibrated:
            return None
        if not bundle.manifest.whole:
            return None  # it cannot get from a token to its own input
        if bundle.manifest.left_out:  # there are no weights to ask
            if len(tokens) > 1 and tokens[-1] != first:
                return None
            raise SparkportError(
                f"A cut-down bundle takes only prompts that start with token {first}, once, as "
                "its chat template's do. Put that in front, or use the bundle that it was packaged from."
            )
        before = self(tokens[:-1])
        found = self._float_pass(tokens[-1], before)
        if before.tokens and not found.clips:
            return None
        # Such tokens all point the same way, in which rounded weights err most. The stored one shows by how much.
        usual, stored = self._usual, self([first])
        entries, share = Tensors(), 0.0
        for stage, new in found.entries.items():
            x, y = found.inputs[stage], usual.inputs[stage]
            share = max(0.0, float(np.vdot(x, y) / (np.linalg.norm(x) * np.linalg.norm(y) + 1e-30)))
            new = new + np.float32(share) * (stored.entries[stage] - usual.entries[stage])
            entries[stage] = np.concatenate([before.entries.get(stage, new[:, :0]), new], axis=1)
        logits = found.logits + np.float32(share) * (stored.logits[0] - usual.logits)
        return Opening(len(tokens), entries, (*before.logits, logits))

    @cached_property
    def _usual(self) -> _Pass:
        assert self._bundle.manifest.first_token is not None
        return self._float_pass(self._bundle.manifest.first_token, Opening())

    def _float_pass(self, token: int, before: Opening) -> _Pass:
        bundle, slices = self._bundle, self._bundle.manifest.slices
        step, clips = Step(bundle, self._key, before.tokens, 1), False
        entries, inputs = Tensors(), Tensors()
        x = bundle.basis(slices[0], "embedding").to_graph(bundle.embed([token]))[None]
        carried = Carried().put_tokens(bundle, step.start, [token])
        for number, part in enumerate(slices):
            state = SliceState(bundle, part.replace(encodings={}), before.entries, carried)
            outputs = run_session(self._sessions(number), state.feeds(step, x))
            state.lend(step, outputs, 1)
            for name, port in part.graphs["decode"].outputs.items():
                if name.startswith(("k_", "v_")):
                    entries[port.stage] = bundle.to_checkpoint(state.part, port.stage, outputs[name])[0, :, -1:]
                    inputs[port.stage] = outputs.get(input_stage(part.layer_range[int(name.rpartition("_")[2])]), x)
            clips = clips or any(_clips(part, stage, values) for stage, values in outputs.items())
            x = outputs.get("hidden", x)
        return _Pass(entries, inputs, bundle.capped(outputs["logits"][0]), clips)

    @cached_property
    def _calibrated(self) -> set[tuple[int, ...]]:
        """How a chat opens. Calibration has seen that, so a chat never waits for the CPU."""
        tokenizer, question = self._bundle.tokenizer, {"role": "user", "content": "Hello"}
        if tokenizer is None or tokenizer.chat.template is None:
            return set()
        try:
            opening = tuple(tokenizer.encode_chat([question])[:2])
        except SparkportError:
            return set()
        return {opening} if opening[0] == self._bundle.manifest.first_token else set()

    def _float_session(self, number: int) -> InferenceSession:
        """The decode graph with no rounding of activations, and with every stage as an output."""
        part = self._bundle.manifest.slices[number]
        path = self._bundle.graph(part, self._key).path
        model = onnx.load(path, load_external_data=False)
        graph = model.graph
        activations = {port.name for port in graph.input}
        for node in graph.node:
            if node.op_type == "QuantizeLinear" or (
                node.op_type == "DequantizeLinear" and node.input[0] in activations
            ):
                activations.add(node.output[0])
                node.op_type = "Identity"
                del node.input[1:]
        del graph.value_info[:]
        for port in (*graph.input, *graph.output):
            port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        stages = (activations & part.encodings.keys()) - {port.name for port in (*graph.input, *graph.output)}
        graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, sorted(stages)))
        return cpu_session(model.SerializeToString(), path.parent)


def _clips(part: Slice, stage: str, values: Array) -> bool:
    """Only symmetric ranges come from data. The others hold masks and probabilities."""
    encoding = part.encodings.get(stage)
    return encoding is not None and encoding.zero_point == 1 << 15 and np.abs(values).max() > encoding.range[1]

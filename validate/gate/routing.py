"""Let the fp32 model follow a mixture's choice of experts where, and only where, rounding can explain that choice.

Where two experts nearly tie, any rounding may choose the other, and every later token reads the result. So a mixture is
compared with an fp32 model that breaks such ties as the bundle did.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from sparkport.models.reference import Reference
from sparkport.runtime.backends.base import Backend
from sparkport.runtime.backends.cpu.backend import CpuBackend, Loaded
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.bundle.manifest import Slice
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.engine.teacher_forcing import Schedule, forced_blocks
from sparkport.validate.gate.record import Check, RoutingRow
from sparkport.validate.result import counted
from sparkport.validate.saved_reference import BLOCK_ROWS

# A gate sees about 100,000 choices, and the errors have heavier tails than a normal distribution.
_DEVIATIONS = 6.0
_DEVIATIONS_A_MEDIAN = 1.4826
_FLOAT32_ERROR = 1e-6
# The experts' outputs are kept as so many random projections, which keep their errors to about a tenth.
_SKETCH = 64
# An expert is wrong if the tokens that use it are so many times further off than the layer's better tokens.
_TIMES_WORSE, _FEWEST_TOKENS = 4.0, 8


def routed_layers(bundle: Bundle, layers: range) -> list[int]:
    return [layer for layer in layers if bundle.spec.sizes(layer).experts]


@dataclass(frozen=True)
class _Tapped(Loaded):
    aliases: dict[str, str]

    def run(self, feeds: Tensors) -> Tensors:
        outputs = super().run(feeds)
        return outputs | {alias: outputs[name] for name, alias in self.aliases.items()}


class RouterTaps(CpuBackend):
    """The CPU, with a mixture's inner results as further outputs: `router:layer3`, `chosen:` and `experts_out:`."""

    def load(self, graph: Graph, taps: Sequence[str] = (), profile: Path | None = None) -> Loaded:
        aliases = dict[str, str]()
        for node in onnx.load(graph.path, load_external_data=False).graph.node:
            if node.op_type == "TopK":
                layer = node.output[1].partition(".")[0]
                aliases |= {f"{layer}.{stage}": f"{stage}:{layer}" for stage in ("router", "experts_out")}
                aliases[node.output[1]] = f"chosen:{layer}"
        loaded = super().load(graph, list(dict.fromkeys([*taps, *aliases])), profile)
        return _Tapped(loaded.session, loaded.weights, aliases)


class RoutedRun:
    """One run of a mixture on `RouterTaps`, and the fp32 model's run that follows it."""

    def __init__(self, name: str, reference: Reference, max_kl: float) -> None:
        # KL grows with the square of an error, so this follows the recipe and --max-kl.
        self._name, self._reference, self._most_error = name, reference, max_kl**0.5
        self._seen: dict[tuple[int, int], list[tuple[Array, ...]]] = defaultdict(list)
        self._followed, self._error, self._faults, self._wrong_experts = 0, 0.0, list[str](), list[str]()
        self._sketch = np.random.default_rng(0).standard_normal((reference.checkpoint.spec.hidden, _SKETCH), np.float32)

    def blocks(
        self, bundle: Bundle, backend: Backend, sequences: Sequence[Sequence[int]], schedule: Schedule
    ) -> Iterator[tuple[int, int, Array]]:
        """Run `forced_blocks`. All layers have run by the first block, so `hidden` can be asked for from then on."""

        def watch(part: Slice, sequence: int, step: Step, outputs: Tensors) -> None:
            for layer in routed_layers(bundle, part.layer_range):
                logits, summed = (
                    bundle.to_checkpoint(part, f"layer{layer}.{stage}", outputs[f"{stage}:layer{layer}"])
                    for stage in ("router", "experts_out")
                )
                seen = logits, np.sort(outputs[f"chosen:layer{layer}"]), summed @ self._sketch
                self._seen[layer, sequence].append(tuple(values[0, : step.count] for values in seen))

        self._sequences = sequences
        return forced_blocks(bundle, backend, sequences, schedule, watch)

    @cached_property
    def hidden(self) -> list[Array]:
        """The input of the fp32 model's head for each sequence, once it has followed the near ties."""
        from sparkport.models.modeling.routing import Steered, watching_experts

        order = sorted(self._seen)  # in which the fp32 model runs
        places = [(layer, at) for layer, sequence in order for at in range(len(self._sequences[sequence]))]
        logits, chosen, sums = map(np.concatenate, zip(*(x for key in order for x in self._seen[key]), strict=True))
        done, exact_sums = 0, list[Array]()

        def choose(exact: Array, own: Array) -> Array:
            nonlocal done
            rows = slice(done, done := done + len(exact))
            return self._choose(exact, own, logits[rows], chosen[rows], places[rows])

        with Steered(choose), watching_experts(lambda summed: exact_sums.append(summed @ self._sketch)):
            hidden = self._reference.hidden(self._sequences)
        assert done == len(places)
        exact, layers = np.concatenate(exact_sums), np.array([layer for layer, _ in places])
        errors = np.linalg.norm(sums - exact, axis=1) / np.linalg.norm(exact, axis=1).clip(min=1e-30)
        for layer in np.unique(layers):
            self._check_experts(layer, chosen[layers == layer], errors[layers == layer])
        return hidden

    def logits(self, positions: Array) -> Iterator[Array]:
        """Yield the following fp32 model's logits at these positions of the first sequence."""
        for at in range(0, len(positions), BLOCK_ROWS):
            yield from self._reference.head(self.hidden[0][positions[at : at + BLOCK_ROWS]])

    def findings(self, unfollowed_kl: float) -> Iterator[RoutingRow | Check]:
        choices = sum(len(chosen) for steps in self._seen.values() for _, chosen, _ in steps)
        figures = {"choices": choices, "followed": self._followed, "faults": len(self._faults), "error": self._error}
        yield RoutingRow.model_validate(figures | {"run": self._name, "kl_without_following": unfollowed_kl})
        problems = [f"In {self._name}, {fault}" for fault in self._wrong_experts + self._faults]
        if not self._error <= self._most_error:
            off = f"{self._error:.1%} of their spread (at most {self._most_error:.1%})"
            problems.insert(0, f"In {self._name}, a router's logits are off by {off}.")
        followed = f"{self._followed:,} of {counted(choices, 'choice')}"
        yield Check.of(
            "routing",
            problems,
            f"In {self._name}, {followed} of experts were near ties, where the fp32 model was made to choose as "
            f"the bundle did; without that, KL is {unfollowed_kl:.5f}.",
        )

    def _check_experts(self, layer: int, chosen: Array, errors: Array) -> None:
        """Check each expert's error on the tokens that choose it, since one wrong expert may hardly move the mean
        KL.
        """
        most = max(2 * self._most_error, _TIMES_WORSE * float(np.quantile(errors, 0.25)))
        own = {expert: errors[(chosen == expert).any(1)] for expert in np.unique(chosen)}
        usual = [(np.median(found), expert) for expert, found in own.items() if len(found) >= _FEWEST_TOKENS]
        error, expert = max(usual, default=(0, None))
        if not error <= most:
            off = f"{error:.0%} off (at most {most:.0%})"
            self._wrong_experts.append(f"the experts of layer {layer} are {off} where expert {expert} is chosen.")

    def _choose(self, exact: Array, own: Array, found: Array, chosen: Array, places: list[tuple[int, int]]) -> Array:
        error = _rounding_error(exact, found)
        self._error = max(self._error, float(np.median(error, 0).max() / exact.std(1).mean()))
        used = own.copy()
        for row in np.flatnonzero((np.sort(own) != chosen).any(1)):
            dropped, added = np.setdiff1d(own[row], chosen[row]), np.setdiff1d(chosen[row], own[row])
            margins = exact[row, dropped, None] - exact[row, added]
            if (
                len(added) == len(dropped)
                and (margins <= _DEVIATIONS * np.hypot(error[row, dropped, None], error[row, added])).all()
            ):
                used[row], self._followed = chosen[row], self._followed + 1
            else:
                layer, position = places[row]
                self._faults.append(
                    f"layer {layer} leaves out expert {dropped[0]} at position {position}, which is no near tie."
                )
        return used


def _rounding_error(exact: Array, found: Array) -> Array:
    """Return the standard deviation [tokens, experts] of the error in a router's logits.

    It is each expert's usual error, raised for a token whose logits are all further off than usual. Medians keep a
    wrong expert or a wrong token from excusing itself, and a shift of all of a token's logits changes no choice.
    """
    apart = found - exact
    apart = np.abs(apart - np.median(apart, 1, keepdims=True))
    usual = np.maximum(np.median(apart, 0), _FLOAT32_ERROR)
    return _DEVIATIONS_A_MEDIAN * usual * np.maximum(1, np.median(apart / usual, 1, keepdims=True))

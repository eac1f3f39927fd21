"""What only bundles of formats 1 and 2 and their packages need: they store a first token, and refuse some openings."""

from collections.abc import Sequence

from safetensors import SafetensorError

from sparkport.models.aux_inputs import AuxInputs
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.errors import DamagedBundle
from sparkport.runtime.language.tokenizer import first_token
from sparkport.runtime.legacy.opening import Opener, stored_entries
from sparkport.validate.gate.expected import Expected, lacking
from sparkport.validate.gate.record import Check, Findings
from sparkport.validate.gate.subjects import BundleSubject, PackageSubject
from sparkport.validate.metrics import snr_db
from sparkport.validate.parity import layer_outputs

# The stored results are computed in float32, so only another form of GELU moves them.
_EXACT_DB, _APPROXIMATE_DB = 40, 10


def runs_every_token(bundle: Bundle) -> bool:
    return bundle.manifest.first_token is None


def first_position(bundle: Bundle, tokens: Sequence[int]) -> int:
    """Return the first position that the graphs run. The host computes those before it in float."""
    return Opener(bundle)(tokens).tokens


def check_first_token(subject: BundleSubject) -> Findings:
    bundle, slices, problems = subject.bundle, subject.bundle.manifest.slices, []
    if (token := bundle.manifest.first_token) is None:
        return
    try:
        stored = {stage: values for part in slices for stage, values in stored_entries(bundle, part).items()}
        stored["logits"] = bundle.table(slices[-1], "first_logits")
    except (DamagedBundle, SafetensorError) as error:
        yield Check(name="tables", passed=False, detail=str(error))
        return
    if bundle.tokenizer and token not in (first_token(bundle.tokenizer, None), bundle.manifest.chat.bos):
        problems.append(f"The stored first token is {token}, which opens neither a chat nor a text.")
    least = _APPROXIMATE_DB if bundle.spec.activation != "silu" and bundle.settings.gelu != "exact" else _EXACT_DB
    if not (exact := _exact(bundle, subject.expected, token, list(stored))):
        yield lacking("The stored first token's K, V and logits")
    for name, values in exact.items():
        if values.shape != stored[name].shape:
            problems.append(f"The stored first token's {name} has the shape {stored[name].shape}.")
        elif not (snr := snr_db(values, stored[name])) >= least:
            problems.append(f"The stored first token's {name} is {snr:.1f} dB from fp32 (at least {least}).")
    yield Check.of("tables", problems, "The stored first token's K, V and logits match the fp32 model." * bool(exact))


def check_refusals(subject: PackageSubject) -> Findings:
    first, seconds = subject.record.first_token, subject.record.second_tokens
    if first is not None:
        other = (first + 1) % subject.record.spec.vocab
        yield subject.trial().check_refuses("a prompt with another first token", [other], "must start with")
        if seconds and seconds.clipping:
            opening = [first, seconds.clipping[-1]]
            yield subject.trial().check_refuses("a second token that would clip", opening, "may clip")


def _exact(bundle: Bundle, expected: Expected, token: int, names: list[str]) -> Tensors:
    """Return the fp32 model's results for the token, or none if neither it nor a file has them."""
    keys = {name: f"first.{token}.{name}" for name in names}
    if expected.saved and all(key in expected.saved for key in keys.values()):
        return {name: expected.saved[key] for name, key in keys.items()}
    if not expected.runs:
        return {}
    reference, layers, found = expected.source.reference, bundle.settings.layer_range, Tensors()
    for layer, output in layer_outputs(reference, reference.embed([token]), AuxInputs([token]), layers):
        found |= {f"layer{layer}.k_cache": output.keys, f"layer{layer}.v_cache": output.values}
    found["logits"] = reference.head(output.hidden)[0]
    expected.learnt |= {key: found[name] for name, key in keys.items()}
    return {name: found[name] for name in names}

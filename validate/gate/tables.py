"""Check the arrays that the host reads: the parts of the bases, and the stored first token's results."""

from collections.abc import Iterator
from hashlib import sha256

from safetensors import SafetensorError

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.engine.state import stored_entries
from sparkport.runtime.errors import DamagedBundle
from sparkport.runtime.language.tokenizer import first_token
from sparkport.validate.gate.expected import Expected
from sparkport.validate.gate.record import Check
from sparkport.validate.metrics import snr_db
from sparkport.validate.result import counted

# They are computed in float32, so only another form of GELU moves them.
_EXACT_DB, _APPROXIMATE_DB = 40, 10


def check_tables(bundle: Bundle, expected: Expected) -> tuple[Check, list[str]]:
    """Also gives what could not be checked."""
    token, count = bundle.manifest.first_token, len({name for _, name in _basis_parts(bundle)})
    try:
        problems, stored = list(_changed_parts(bundle)), {} if token is None else _stored(bundle)
    except (DamagedBundle, SafetensorError) as error:
        return Check(name="tables", passed=False, detail=str(error)), []
    detail = f"{counted(count, 'array')} of the bases have their hashes."
    if token is None:
        return Check.of("tables", problems, detail if count else "The bundle needs none."), []
    if bundle.tokenizer and token not in (first_token(bundle.tokenizer, None), bundle.manifest.chat.bos):
        problems.append(f"The stored first token is {token}, which opens neither a chat nor a text.")
    exact = expected.first_token(token, stored)
    if exact is None:
        return Check.of("tables", problems, detail), ["The stored first token's K, V and logits"]
    approximate = bundle.spec.activation != "silu" and bundle.settings.gelu != "exact"
    least = _APPROXIMATE_DB if approximate else _EXACT_DB
    for name, values in stored.items():
        if values.shape != exact[name].shape:
            problems.append(f"The stored first token's {name} has the shape {values.shape}.")
        elif not (snr := snr_db(exact[name], values)) >= least:
            problems.append(f"The stored first token's {name} is {snr:.1f} dB from fp32 (at least {least}).")
    return Check.of("tables", problems, f"{detail} The stored first token's K, V and logits are the fp32 model's."), []


def _stored(bundle: Bundle) -> Tensors:
    slices = bundle.manifest.slices
    entries = {stage: values for part in slices for stage, values in stored_entries(bundle, part).items()}
    return entries | {"logits": bundle.table(slices[-1], "first_logits")}


def _basis_parts(bundle: Bundle) -> set[tuple[int, str]]:
    bases = ((number, basis) for number, part in enumerate(bundle.manifest.slices) for basis in part.bases.values())
    return {(number, name) for number, basis in bases for name in basis.values()}


def _changed_parts(bundle: Bundle) -> Iterator[str]:
    """Each was named by its hash when the weights were moved into its basis."""
    for number, name in sorted(_basis_parts(bundle)):
        part = bundle.manifest.slices[number]
        array = bundle.table(part, name)
        if name != "basis." + sha256(repr(array.shape).encode() + array.tobytes()).hexdigest()[:12]:
            stage = next(stage for stage, basis in part.bases.items() if name in basis.values())
            yield f"{part.tables}: a part of the basis of {stage} is not what the graphs were built with."

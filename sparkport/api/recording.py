"""Record the reference's activations."""

from pathlib import Path
from typing import Annotated, Unpack

from pydantic import Field

from sparkport.api.arguments import File, Files, SourceFlags, path, paths, public, source_of
from sparkport.api.choices import choose_settings, default_out
from sparkport.api.outputs import guard_outputs
from sparkport.calibration.data.capture import Captured, capture_positions, write_capture
from sparkport.calibration.data.corpus import load_corpus
from sparkport.models.activations import write_activations
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.signature import CacheLayout, Geometry, Signature
from sparkport.runtime.schema import Record


class Capture(Record):
    file: Path
    random_weights: bool
    text: str
    positions: list[int]
    arrays: dict[str, Captured]


class Activations(Record):
    files: list[Path]


@public
def capture(
    *,
    layers: str = "all",
    context: int = 1024,
    cache_layout: CacheLayout = "auto",
    text: Files = None,
    samples: Annotated[int, Field(ge=1, le=1 << 16)] = 15,
    out: File | None = None,
    **source: Unpack[SourceFlags],
) -> Capture:
    """Capture a slice's real inputs and its fp32 output, as an npz file."""
    checkpoint = open_checkpoint(source_of(source))
    spec = checkpoint.spec
    settings = choose_settings(spec, layers, False, context=context, cache_layout=cache_layout)
    out = path(out) or Path(str(default_out(checkpoint.name, spec, settings)).removesuffix("fp32") + "acts.npz")
    guard_outputs(out, inputs=[source, text])
    corpus = load_corpus(paths(text), checkpoint.tokenizer(), spec.vocab, samples * (context + 1))
    checkpoint.require(name for layer in range(settings.layers[1]) for name in spec.layer_shapes(layer))
    signature = Signature(Geometry(spec, context, cache_layout), settings.layer_range)
    arrays = write_capture(Reference(checkpoint), signature, corpus, samples, out)
    positions = capture_positions(signature)[:samples]
    return Capture(file=out, random_weights=checkpoint.random, text=corpus.name, positions=positions, arrays=arrays)


@public
def activations(
    model: File,
    output_dir: File,
    *,
    prompt: str | None = None,
    layer: int | str | None = None,
    revision: str | None = None,
    adapter: File | None = None,
    trust_remote_code: bool = False,
) -> Activations:
    """Write the real inputs of a layer's matrix products as .f32bin files."""
    flags = SourceFlags(model=model, revision=revision, adapter=adapter, trust_remote_code=trust_remote_code)
    checkpoint = open_checkpoint(source_of(flags))
    return Activations(
        files=write_activations(checkpoint, path(output_dir), prompt, None if layer is None else str(layer))
    )

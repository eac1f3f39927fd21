"""From float weights and samples to a QDQ bundle, a slice at a time."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from sparkport.calibration.data.captured_samples import CapturedSamples
from sparkport.calibration.data.samples import Samples, TextSamples
from sparkport.calibration.data.spool import Spool
from sparkport.calibration.forecast import announce, forecast
from sparkport.calibration.methods.first_token import huge_channel
from sparkport.calibration.methods.raise_bits import raise_bits
from sparkport.calibration.methods.rotate import residual_basis, spread_evenly
from sparkport.calibration.methods.statistics import plain_stream
from sparkport.calibration.methods.weigh_outputs import weigh_outputs
from sparkport.calibration.qdq.weights import matrix_stage
from sparkport.calibration.recipe import FITTED, FROM_GRADIENTS, MIN_FITTING_TOKENS, Recipe
from sparkport.calibration.slices import SliceQuantiser
from sparkport.export.graph import slice_graph
from sparkport.export.ops import Form
from sparkport.export.plan import plan_slices
from sparkport.export.staging import Finisher, staging
from sparkport.export.tables import add_tables
from sparkport.export.weights import Weights
from sparkport.export.writer import SliceWriter
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import Settings, Slice
from sparkport.runtime.bundle.signature import Signature
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.progress import note, track


def quantise_bundle(
    weights: Weights,
    settings: Settings,
    recipe: Recipe,
    samples: Samples,
    out: Path,
    *,
    rank: bool = False,
    finisher: Finisher = None,
) -> Bundle:
    """Calibrate and write a bundle. With `rank`, each 4-bit matrix's share of the KL is stored as its `sensitivity`."""
    settings, notes = _possible(settings, weights.spec, samples)
    _check_patterns(weights, settings, recipe, samples)
    plan = plan_slices(weights.spec, settings)
    streams = {"rounded": samples.fitted, "plain": plain_stream(samples)}
    if "fit_outputs" in settings.methods:
        streams["exact"] = samples.fitted
    waiting = [(stream, sample) for stream, members in streams.items() for sample in members]
    residual, form = residual_basis(weights, settings.layer_range, settings.methods), Form(settings.gelu)
    weighing = rank or not set(FROM_GRADIENTS).isdisjoint(settings.methods)

    with staging(out, weights.source, settings, recipe, samples.key, rank) as stage:
        announce(forecast(weights, settings, recipe, samples, weighing=weighing), stage.scratch)
        spool = Spool(stage.scratch)
        samples.start(spool, settings.layers[0])
        for message in notes:
            note(message)
        if samples.openings is not None and residual.scale is not None:
            x = spool["start", samples.openings]
            residual = spread_evenly(residual, huge_channel(weights, samples, settings.layer_range, x, form))
        if weighing:
            harm = weigh_outputs(weights, samples, spool, form)
            recipe = raise_bits(recipe, harm, weights.spec) if "raise_bits" in settings.methods else recipe
        slices: list[Slice] = []
        for number, planned in enumerate(track(plan, "Slices")):
            if part := stage.finished(planned.name):
                slices.append(part)
                continue
            for stream, sample in waiting:
                x = spool[(stream, number, sample) if number else ("start", sample)]
                spool[stream, "x", sample] = x if number or stream == "plain" else residual.to_graph(x)
            earlier = {
                stage: encoding
                for part in slices
                for stage, encoding in part.encodings.items()
                if stage.startswith("layer")
            }
            writer = SliceWriter(stage.folder, weights.spec, settings, planned)
            part = SliceQuantiser(weights, recipe, samples, spool, writer, residual).run(earlier)
            part = _with_sensitivities(part, harm) if rank else part
            for stream, sample in waiting:  # kept apart, so that an interrupted run can go on from here
                spool[stream, number + 1, sample] = spool[stream, "x", sample]
            slices.append(stage.finish(part, writer.data.record()))
        calibration = samples.record.replace(notes=tuple(notes))
        stage.assemble(weights, settings, slices, calibration=calibration)
        add_tables(stage.folder, weights)
        return stage.publish(finisher)


def _with_sensitivities(part: Slice, harm: Mapping[str, float]) -> Slice:
    """Record each 4-bit matrix's harm in the slice. The head's is not measured, so it ranks last."""
    formats = {
        name: form.replace(sensitivity=harm.get(name, 0.0) * form.elements) if form.bits == 4 else form
        for name, form in part.quantised_weights.items()
    }
    return part.replace(quantised_weights=formats)


def _possible(settings: Settings, spec: Spec, samples: Samples) -> tuple[Settings, list[str]]:
    """Return the settings without the methods that these samples cannot serve, and the reasons."""
    methods, notes = settings.methods, []
    if "first_token" in methods and samples.openings is None:
        methods = tuple(method for method in methods if method != "first_token")
        notes.append("Left out first_token: captured samples do not show how a sequence opens.")
    fitted = [method for method in methods if method in FITTED]
    if fitted and samples.record.tokens < MIN_FITTING_TOKENS:
        methods = tuple(method for method in methods if method not in FITTED)
        notes.append(
            f"Using plain rounding, without {', '.join(fitted)}: there are {samples.record.tokens} calibration "
            f"tokens, and they need {MIN_FITTING_TOKENS}."
        )
    backwards = [method for method in methods if method in FROM_GRADIENTS]
    if backwards and not (settings.whole(spec) and isinstance(samples, TextSamples) and find_spec("torch")):
        methods = tuple(method for method in methods if method not in backwards)
        notes.append(f"Left out {', '.join(backwards)}: gradients need text, the whole model and torch.")
    if notes and isinstance(samples, CapturedSamples):
        notes.append("To keep every method, calibrate on text: pass --text FILE in place of --acts, or neither.")
    return settings.replace(methods=methods), notes


def _check_patterns(weights: Weights, settings: Settings, recipe: Recipe, samples: Samples) -> None:
    if recipe.override:
        signature = Signature(samples.geometry, settings.layer_range, settings.head)
        stages = slice_graph(signature, Form.of(settings)).stages
        measured = [name for name, stage in stages.items() if stage.range in ("observed", "scores", "cache")]
        recipe.check_patterns({matrix_stage(w.name) for w in stages.weights.values() if w.role == "matrix"}, measured)

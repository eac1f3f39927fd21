"""From float weights and samples to a QDQ bundle, a slice at a time."""

from pathlib import Path

from calibration.rebase import residual_basis
from calibration.recipe import FITTED, MIN_FITTING_TOKENS, Recipe
from calibration.samples import Samples
from calibration.slices import SliceQuantiser
from calibration.spool import Spool
from calibration.statistics import plain_stream
from export.builder import stage_of
from export.graph import slice_graph
from export.layer import Form
from export.plan import plan_slices
from export.staging import Polish, staging
from export.store import SliceWriter
from export.weights import Weights
from runtime.bundle import Bundle
from runtime.manifest import Settings, Slice
from runtime.progress import note
from runtime.signature import Signature, input_stage


def quantise_bundle(
    weights: Weights,
    settings: Settings,
    recipe: Recipe,
    samples: Samples,
    out: Path,
    *,
    rank: bool = False,
    polish: Polish = None,
) -> Bundle:
    """With `rank`, the manifest also gives each 4-bit matrix's sensitivity."""
    settings, notes = _possible(settings, samples)
    _check_patterns(weights, settings, recipe, samples)
    plan = plan_slices(weights.spec, settings)
    streams = {"rounded": samples.fitted, "plain": plain_stream(samples)}
    if "fit_outputs" in settings.methods:
        streams["exact"] = samples.fitted
    waiting = [(stream, sample) for stream, members in streams.items() for sample in members]
    residual = residual_basis(weights.spec, settings.methods)

    with staging(out, weights.source, settings, recipe, samples.key, rank) as stage:
        spool = Spool(stage.scratch)
        samples.start(spool, settings.layers[0])
        for message in notes:
            note(message)
        slices: list[Slice] = []
        for number, planned in enumerate(plan):
            if part := stage.finished(planned.name):
                slices.append(part)
                continue
            note(f"Slice {number + 1} of {len(plan)}: {planned.name}")
            for stream, sample in waiting:
                x = spool[(stream, number, sample) if number else ("start", sample)]
                spool[stream, "x", sample] = x if number or stream == "plain" else residual.to_graph(x)
            entry = slices[-1].encodings[input_stage(planned.layers.start)] if slices else None
            writer = SliceWriter(stage.folder, weights.spec, settings, planned)
            part = SliceQuantiser(weights, recipe, samples, spool, writer, rank).run(entry)
            for stream, sample in waiting:  # kept apart, so that an interrupted run can go on from here
                spool[stream, number + 1, sample] = spool[stream, "x", sample]
            slices.append(stage.finish(part, writer.data.record()))
        calibration = samples.record.replace(notes=tuple(notes))
        stage.assemble(weights, settings, slices, first_token=samples.first_token, calibration=calibration)
        return stage.publish(polish)


def _possible(settings: Settings, samples: Samples) -> tuple[Settings, list[str]]:
    """The settings without the methods that these samples cannot serve, and the reasons."""
    methods, notes = settings.methods, []
    if "first_token" in methods and samples.first_token is None:
        methods = tuple(method for method in methods if method != "first_token")
        notes.append("Left out first_token: it needs text, the source model and a BOS token or a chat template.")
    fitted = [method for method in methods if method in FITTED]
    if fitted and samples.record.tokens < MIN_FITTING_TOKENS:
        methods = tuple(method for method in methods if method not in FITTED)
        notes.append(
            f"Using plain rounding, without {', '.join(fitted)}: there are {samples.record.tokens} calibration "
            f"tokens, and they need {MIN_FITTING_TOKENS}."
        )
    return settings.replace(methods=methods), notes


def _check_patterns(weights: Weights, settings: Settings, recipe: Recipe, samples: Samples) -> None:
    if recipe.override:
        graph = slice_graph(Signature(samples.geometry, settings.layer_range, settings.head), Form.of(settings))
        stages = {stage_of(value) for node in graph for value in node.outputs} | {input_stage(settings.layers[0])}
        recipe.check_patterns([stage for stage in stages if stage.endswith("_proj")] + ["head"] * settings.head, stages)

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from sparkport import options as o
from sparkport.commands.bisect import Prompt

HashFile = Annotated[Path, Argument(help="A file from `stages --hashes`.", callback=o.home)]


def stages(
    bundle: o.BundleFolder,
    stage: Annotated[list[str] | None, Option(help="A name such as layer3.q_rope, with * for any part.")] = None,
    plan: Annotated[bool, Option("--plan", help="List what would be computed, and stop.")] = False,
    hashes: Annotated[Path | None, Option(help="Write a hash for each stage and position.", callback=o.home)] = None,
    dump: Annotated[Path | None, Option(help="A new folder, for a file a stage.", callback=o.home)] = None,
    form: Annotated[Literal["npy", "f32"], Option("--format", help="f32 is raw little-endian float32.")] = "npy",
    layers: Annotated[str | None, Option(help="A:B; the head goes with the last layer. By default all.")] = None,
    start: Annotated[
        Path | None, Option("--input", help="The input of the first of --layers.", callback=o.home)
    ] = None,
    backend: Annotated[str, Option(help="reference, bf16, float, cpu, qnn or a device.")] = "cpu",
    soc: o.Soc = None,
    prompt: Prompt = None,
    tokens: Annotated[int | None, Option(min=1, help="By default 48.")] = None,
    prefill: Annotated[bool, Option("--prefill/--decode", help="The graphs that the tokens go through.")] = True,
    model: o.Model = None,
    config: o.Config = None,
    weights: o.WeightsFolder = None,
    trust_remote_code: o.TrustRemoteCode = False,
    json: o.Json = False,
) -> None:
    """Compute chosen stages on any rung, and hash or dump them."""
    from export.plan import parse_layers
    from runtime.bundle import Bundle
    from runtime.files import check_writable, replacing
    from runtime.state import plan_steps
    from sparkport.backend import backend_for
    from sparkport.output import show
    from sparkport.rungs import check_new_folder, check_rungs, source_opener
    from validate.result import Result
    from validate.stages.dumps import read_input, write_dump
    from validate.stages.hashes import Hashes, hash_positions
    from validate.stages.ladder import Ladder
    from validate.stages.plan import plan_stages, run_plan
    from validate.stages.prompt import choose_tokens
    from validate.stored import write_result

    opened = Bundle(bundle)
    check_rungs(soc, backend)
    if hashes:
        check_writable(hashes)
    if dump:
        check_new_folder(dump)
    ids, source = choose_tokens(opened, prompt, tokens), source_opener(opened, model, config, weights)
    chosen = parse_layers(layers, opened.spec) if layers else opened.settings.layer_range
    schedule, open_backend = partial(plan_steps, prefill=prefill), partial(backend_for, opened, soc=soc)
    with Ladder(opened, ids, schedule, open_backend, source, trust_remote_code) as ladder, ExitStack() as stack:
        planned = plan_stages(ladder.graph_rung("cpu"), chosen, stage or (), resumed=start is not None)
        if plan:
            show({"computed": planned.stages, "wanted": planned.wanted}, planned.stages, json)
            return
        rung = ladder.rung(backend)
        x = read_input(start, opened.spec.hidden, len(ids), rung.origin) if start else ladder.entry(rung)
        if scratch := dump and stack.enter_context(replacing(dump)):
            scratch.mkdir()
        shapes, hashed = {}, {}
        for name, values in run_plan(planned, rung, x):
            shapes[name] = list(values.shape)
            if hashes:
                hashed[name] = hash_positions(values)
            if scratch:
                write_dump(scratch / f"{name}.{form}", values)
    made = Hashes(**Result.origin(opened, rung.device), tokens=ids, first_position=rung.origin, stages=hashed)
    if hashes:
        write_result(hashes, made)
    files = {"hashes": hashes, "dump": dump}
    lines = [
        f"{made.label()}: positions {rung.origin} to {len(ids) - 1}, {len(planned.stages)} stages computed",
        *(f"  {name} {shape}" for name, shape in shapes.items()),
        *(f"Wrote {path}" for path in files.values() if path),
    ]
    show(made.model_dump(exclude={"stages"}) | {"computed": planned.stages, "shapes": shapes} | files, lines, json)


def diff_hashes(first: HashFile, second: HashFile, json: o.Json = False) -> None:
    """Find the first stage and position at which two runs of `stages --hashes` differ."""
    from sparkport.output import show
    from validate.stages.hashes import compare_hashes, read_hashes

    result = compare_hashes(read_hashes(first), read_hashes(second))
    if found := result.first_difference:
        lines = [
            f"First difference: {found.stage} at position {found.position} ({' against '.join(found.hashes)})",
            f"{result.differing} of {result.compared} hashes differ",
        ]
    else:
        lines = [f"All {result.compared} hashes are equal"]
    if result.unshared_stages:
        lines.append(f"{len(result.unshared_stages)} stages are in only one of the files")
    show(result, lines, json)
    if found:
        raise Exit(1)

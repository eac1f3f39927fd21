"""Find where an error arises."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

from sparkport.api.arguments import Count, File, Names, SourceFlags, names, path, public, source_of
from sparkport.api.outputs import guard_outputs
from sparkport.runtime.backends.choice import backend_for
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.engine.steps import plan_steps
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.publishing import check_destination, publishing
from sparkport.runtime.schema import Record
from sparkport.validate.bisect.findings import Bisection
from sparkport.validate.bisect.search import find_fault
from sparkport.validate.result import Result, write_result
from sparkport.validate.source import source_for
from sparkport.validate.stages.dumps import read_input, write_dump
from sparkport.validate.stages.hashes import HashComparison, Hashes, compare_hashes, hash_positions, read_hashes
from sparkport.validate.stages.ladder import Ladder
from sparkport.validate.stages.plan import plan_stages, run_plan
from sparkport.validate.stages.prompt import TOKENS, choose_tokens, every_graph, past_window
from sparkport.validate.stages.rungs import REFERENCES, check_rungs, height


class StagePlan(Record):
    computed: list[str]
    wanted: list[str]


class Stages(Result):
    algorithm: str = "fnv1a64"
    tokens: list[int]
    first_position: int
    computed: list[str]
    shapes: dict[str, tuple[int, ...]]
    hashes: Path | None
    dump: Path | None


@public
def bisect(
    bundle: File,
    *,
    backend: str = "cpu",
    against: str | None = None,
    soc: str | None = None,
    prompt: str | None = None,
    tokens: Count | None = None,
    narrow: bool | None = None,
    bf16: bool = False,
    save: File | None = None,
    out: File | None = None,
    **source: Unpack[SourceFlags],
) -> Bisection:
    """Find the first stage at which a back end, or the bundle itself, goes wrong."""
    opened = Bundle(bundle)
    guard_outputs(out, inputs=[bundle, source])
    if save:
        check_destination(path(save))
    original = source_for(opened, source_of(source))
    against = against or ("cpu" if height(backend) > height("cpu") else "reference")
    check_rungs(soc, backend, against)
    near, far = sorted([against, backend], key=height)
    if near == far or far in REFERENCES:
        raise SparkportError(
            f"bisect cannot compare {backend} with {against}. Name two different back ends, one of which runs the "
            "graphs, such as --backend cpu --against reference; --bf16 adds the error of a bf16 run."
        )
    # The host makes the masks, so two runs of the same bundle cannot differ in their windows.
    ids = choose_tokens(opened, prompt, tokens, past_window(opened) if height(near) < height("cpu") else TOKENS)
    if narrow is None:
        narrow = height(far) > height("cpu") and sum(bool(part.layer_range) for part in opened.manifest.slices) > 1
    with Ladder(opened, ids, every_graph, partial(backend_for, opened, soc=soc), original) as ladder:
        result = find_fault(ladder, far, near, narrow=narrow, bf16=bf16, save=path(save))
    if out:
        write_result(path(out), result)
    return result


@public
def stages(
    bundle: File,
    *,
    stage: Names = None,
    plan: bool = False,
    hashes: File | None = None,
    dump: File | None = None,
    format: Literal["npy", "f32"] = "npy",
    layers: str | None = None,
    input: File | None = None,
    backend: str = "cpu",
    soc: str | None = None,
    prompt: str | None = None,
    tokens: Count | None = None,
    prefill: bool = True,
    **source: Unpack[SourceFlags],
) -> Stages | StagePlan:
    """Compute chosen stages on any back end, and hash or dump them. With `plan`, only list them."""
    opened, hashes, dump = Bundle(bundle), path(hashes), path(dump)
    check_rungs(soc, backend)
    guard_outputs(hashes, inputs=[bundle, source, input])
    if dump:
        check_destination(dump)
    ids, original = choose_tokens(opened, prompt, tokens), source_for(opened, source_of(source))
    chosen = opened.spec.parse_layers(layers) if layers else opened.settings.layer_range
    schedule, open_backend = partial(plan_steps, prefill=prefill), partial(backend_for, opened, soc=soc)
    with Ladder(opened, ids, schedule, open_backend, original) as ladder, ExitStack() as stack:
        planned = plan_stages(ladder.graph_rung("cpu"), chosen, names(stage), resumed=input is not None)
        if plan:
            return StagePlan(computed=planned.stages, wanted=planned.wanted)
        rung = ladder.rung(backend)
        x = read_input(path(input), opened.spec.hidden, len(ids), rung.origin) if input else ladder.entry(rung)
        scratch = dump and stack.enter_context(publishing(dump))
        shapes, hashed = {}, {}
        for name, values in run_plan(planned, rung, x):
            shapes[name] = values.shape
            if hashes:
                hashed[name] = hash_positions(values)
            if scratch:
                write_dump(scratch / f"{name}.{format}", values)
    origin: dict[str, Any] = Result.origin(opened, rung.device) | {"tokens": ids, "first_position": rung.origin}
    if hashes:
        write_result(hashes, Hashes(**origin, stages=hashed))
    return Stages(**origin, computed=planned.stages, shapes=shapes, hashes=hashes, dump=dump)


@public
def diff_hashes(first: File, second: File) -> HashComparison:
    """Find the first stage and position at which two runs of `stages` with `hashes` differ."""
    return compare_hashes(read_hashes(path(first)), read_hashes(path(second)))

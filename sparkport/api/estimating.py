"""What a model costs on the NPU."""

from typing import Any, Literal, Unpack

from sparkport.api.arguments import File, Names, SourceFlags, public, source_of
from sparkport.api.choices import choose_recipe, choose_settings, graph_sizes, with_recipe
from sparkport.calibration.sketch import estimate_sketch
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import Gelu
from sparkport.runtime.bundle.signature import CacheLayout
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.npu.estimate import Estimate, estimate_bundle


@public
def estimate(
    bundle: File | None = None,
    *,
    layers: str | None = None,
    lm_head: bool | None = None,
    context: int | None = None,
    cache_layout: CacheLayout | None = None,
    gelu: Gelu | None = None,
    chunk: int | None = None,
    draft: int | None = None,
    recipe: File | None = None,
    kv_bits: Literal[8, 16] | None = None,
    without: Names = None,
    with_: Names = None,
    **source: Unpack[SourceFlags],
) -> Estimate:
    """Estimate the NPU cycles and memory traffic of a bundle, or of what `build` would make with these keywords."""
    passed: dict[str, Any] = {name: value for name, value in (locals() | source).items() if value not in (None, [])}
    if bundle is not None:
        if flags := [name for name in passed if name not in ("bundle", "source", "trust_remote_code")]:
            flag = "--" + flags[0].strip("_").replace("_", "-")
            raise SparkportError(f"A bundle has its own settings. Leave out either {flag} or the bundle.")
        return estimate_bundle(Bundle(bundle))
    chosen = choose_recipe(recipe or "w8a16", None, kv_bits, without=without, with_=with_)
    checkpoint = open_checkpoint(source_of(source))
    shape: dict[str, Any] = {name: passed[name] for name in ("context", "cache_layout", "gelu") if name in passed}
    shape |= graph_sizes(checkpoint.spec, context or 1024, chunk, draft)
    settings = with_recipe(choose_settings(checkpoint.spec, layers or "all", lm_head, **shape), chosen)
    return estimate_sketch(checkpoint.name, checkpoint.spec, settings, chosen)

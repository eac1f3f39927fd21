"""Time and check a back end, and write examples for an app that runs the graphs itself."""

from sparkport.api.arguments import Count, File, path, public
from sparkport.export.genai.package import Package, open_folder
from sparkport.runtime.backends.choice import backend_for
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import SparkportError
from sparkport.validate.bench import Benchmark, time_bundle
from sparkport.validate.doctor import Diagnosis, diagnose
from sparkport.validate.examples import Examples, write_examples
from sparkport.validate.packages import time_package


@public
def bench(
    bundle: File,
    *,
    backend: str = "cpu",
    soc: str | None = None,
    runs: Count = 20,
    prompt_tokens: Count | None = None,
    ops: bool = False,
) -> Benchmark:
    """Time a bundle: loading, the first token, prefill, decode and each slice."""
    if isinstance(opened := open_folder(bundle), Package):
        if ops:
            raise SparkportError("genai gives no times for ops. Leave out --ops, or time the package's bundle.")
        return time_package(opened, backend, soc, runs, prompt_tokens)
    with backend_for(opened, backend, soc) as running:
        return time_bundle(opened, running, runs, prompt_tokens, ops)


@public
def doctor(*, backend: str | None = None, soc: str | None = None) -> Diagnosis:
    """Check what this machine or a back end can do, and say how to fix what fails."""
    return diagnose(backend, soc)


@public
def examples(bundle: File, *, out: File = "examples", prompt: str = "Hello", backend: str = "cpu") -> Examples:
    """Write every graph's inputs and outputs for a prompt, to check an app's own host code against."""
    opened = Bundle(bundle)
    opened.require_whole()
    tokens = (
        opened.tokenizer.encode_chat([{"role": "user", "content": prompt}])
        if opened.tokenizer
        else [opened.first_token or 0, 3, 4, 5]
    )
    with backend_for(opened, backend) as running:
        return write_examples(opened, running, tokens, path(out))

"""What a package's configs say that a run here would not show: where its graphs run, and which tokens end an answer."""

from collections.abc import Iterator
from typing import Any

from sparkport.export.genai.pipeline import slice_options
from sparkport.export.genai.record import CONFIG
from sparkport.runtime.npu.chips import find_chip
from sparkport.validate.gate.genai.running import read_configs
from sparkport.validate.gate.record import Check, Findings
from sparkport.validate.gate.subjects import PackageSubject

# The others only tune the clocks and the compiler.
_BINDING = ("backend_type", "offload_graph_io_quantization", "soc_model", "htp_arch")


def check(subject: PackageSubject) -> Findings:
    configs = read_configs(subject.folder, subject.record)
    problems = [f"{name}: {problem}" for name, config in configs.items() for problem in _stages(subject, config)]
    stop = set(subject.bundle.manifest.chat.stop if subject.bundle else subject.record.chat.stop)
    if CONFIG not in configs:
        problems.append(f"{CONFIG} does not describe a decoder pipeline.")
    else:
        ends = configs[CONFIG]["model"].get("eos_token_id", [])
        ends = set(ends if isinstance(ends, list) else [ends]) - {subject.record.spec.vocab}  # the pad is no token
        for tokens in {frozenset(ends), frozenset(subject.record.chat.stop)} - {frozenset(stop)}:
            problems.append(f"The package stops at the tokens {sorted(tokens)}, and the model at {sorted(stop)}.")
    yield Check.of("config", problems, "genai's configs have the right providers, ports and stop tokens.")


def _stages(subject: PackageSubject, config: dict[str, Any]) -> Iterator[str]:
    soc = subject.record.soc
    wanted = slice_options(find_chip(soc))["provider_options"][0]["qnn"] if soc else {}
    for name, stage in config["model"]["decoder"]["pipeline"][0].items():
        providers, loader = stage["session_options"].get("provider_options", []), subject.loaders.get(stage["filename"])
        if loader is None:
            if providers:
                yield f"{name} is a graph for the CPU, and asks for a provider."
        elif [list(provider) for provider in providers] != [["qnn"]]:
            yield f"{name} loads a context binary, and does not ask for the provider qnn alone."
        elif wrong := [option for option in _BINDING if providers[0]["qnn"].get(option) != wanted.get(option)]:
            yield f"{name} has the wrong {wrong[0]} for the {soc}."
        elif any({x.name for x in getattr(loader.ports, side)} != set(stage[side]) for side in ("inputs", "outputs")):
            yield f"{name} binds other ports than {stage['filename']} has."

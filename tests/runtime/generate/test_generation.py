import io
import json
import subprocess
import sys

import numpy as np
import pytest

import sparkport
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Encoding
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.generate import model as model_module
from sparkport.runtime.generate.drafting import Drafter
from sparkport.runtime.generate.model import Model
from sparkport.runtime.generate.sampling import Sampler, Sampling
from tests.bundles import float_bundle

PROMPT = [0, 40, 41, 42, 43, 40, 41, 42, 43, 40]


@pytest.fixture(scope="module", params=["ring", "roll"])
def roomy(request, checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("roomy") / "bundle"
    return float_bundle(checkpoint, out, context=128, chunk=16, draft=4, cache_layout=request.param)


def test_greedy_output_is_the_references_whatever_the_draft(roomy, checkpoint, monkeypatch):
    expected = Reference(open_checkpoint(str(checkpoint))).generate(PROMPT, 40, [1])
    assert len(expected) > 24, "the ring should wrap"
    model = Model(roomy, CpuBackend())
    assert list(model.generate_tokens(PROMPT, 40, speculate=False)) == expected
    assert model.last.tokens_per_pass == 1
    assert list(model.generate_tokens(PROMPT, 40)) == expected

    class HalfRight(Drafter):
        def draft(self, limit):
            coming = expected[len(self._tokens) - len(PROMPT) :][:limit]
            return [token if i < len(self._tokens) % 4 else (token + 1) % 300 for i, token in enumerate(coming)]

    monkeypatch.setattr(model_module, "Drafter", HalfRight)
    assert list(model.generate_tokens(PROMPT, 40)) == expected
    assert 1.5 < model.last.tokens_per_pass < 4


def test_a_chat_keeps_its_cache_after_the_window_has_moved_on(roomy):
    model, history = Model(roomy, CpuBackend()), [{"role": "user", "content": "one two three"}]
    "".join(model.generate(history, 20))
    settled = len(roomy.tokenizer.encode_chat(history, reply=False))
    history += [{"role": "assistant", "content": "four"}, {"role": "user", "content": "five"}]
    "".join(model.generate(history, 12))
    fresh = Model(roomy, CpuBackend())
    "".join(fresh.generate(history, 12))
    assert model.last.reused_tokens >= settled and fresh.last.reused_tokens == 0
    assert model.last.tokens == fresh.last.tokens


def test_the_drafter_follows_the_longest_match():
    assert Drafter([1, 2, 3, 9, 5, 2, 4, 1, 2]).draft(3) == [3, 9, 5]
    assert Drafter([1, 2, 3]).draft(3) == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, np.array([0.01, 0.25, 0.0225, 0.0625]) / 0.345),
        ({"temperature": 1, "top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"temperature": 1, "top_k": -1, "top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_sampling_draws_from_the_right_distribution(options, expected):
    pick, logits = Sampler(Sampling(seed=1, **options), Encoding()), np.log([0.1, 0.5, 0.15, 0.25])
    shares = np.bincount([pick(logits) for _ in range(3000)], minlength=4) / 3000
    assert shares == pytest.approx(expected, abs=0.03) and np.array_equal(shares == 0, np.array(expected) == 0)


def test_a_seed_repeats_and_speculation_does_not_change_it(fp32_bundle):
    model = sparkport.load(fp32_bundle)
    runs = [(1, True), (1, False), (2, True)]
    texts = ["".join(model.generate("hi", 20, temperature=3, seed=seed, speculate=on)) for seed, on in runs]
    assert texts[0] == texts[1] != texts[2]


def test_streaming_never_cuts_a_character(fp32_bundle):
    tokenizer, text = Bundle(fp32_bundle).tokenizer, "naïve 你好 🙂!"
    decode, tokens = tokenizer.stream(), tokenizer.encode(text)
    pieces = [decode(token) for token in tokens]
    assert "".join(pieces) == text and "" in pieces


def test_thinking_changes_the_end_of_the_prompt(fp32_bundle):
    tokenizer, chat = Bundle(fp32_bundle).tokenizer, [{"role": "user", "content": "hi"}]
    assert tokenizer.decode(tokenizer.encode_chat(chat)[-1:]) == "<think>"
    assert tokenizer.decode(tokenizer.encode_chat(chat, thinking=False)[-1:]) == "</think>"


def test_a_full_context_stops_and_says_so(cli, fp32_bundle):
    run = cli("generate", fp32_bundle, "--prompt", "hi", "--json")
    assert run.json["finish"] == "context" and run.json["prompt_tokens"] + len(run.json["tokens"]) == 48
    assert "context of 48 tokens is full" in run.err and run.json["where"] == "cpu"
    assert cli("generate", fp32_bundle, "--raw", "--prompt", "z" * 60).refused("60 tokens", "48")


def test_the_interactive_chat_answers_each_line(cli, roomy, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n\nmore\n/reset\nhi\n/exit\nunheard\n"))
    run = cli("generate", roomy.folder, "--max-tokens", 3)
    assert run.status == 0 and run.err.count("decode 3 tokens") == 3


def test_examples_replay(cli, w8_bundle, tmp_path):
    index = cli("examples", w8_bundle, "--out", tmp_path / "e", "--prompt", "hello there", "--json").json
    assert index == json.loads((tmp_path / "e" / "examples.json").read_text())
    assert {"layers_0_4_prefill.onnx", "layers_0_4_decode.onnx", "head_decode.onnx"} <= {
        c["graph"] for c in index["calls"]
    }

    def read(files):
        return {
            name: np.fromfile(tmp_path / "e" / f["file"], f["dtype"]).reshape(f["shape"]) for name, f in files.items()
        }

    for call in index["calls"]:
        [outputs] = CpuBackend().run(Graph(w8_bundle / call["graph"]), [read(call["inputs"])])
        assert all(np.array_equal(outputs[name], array) for name, array in read(call["outputs"]).items())
    assert cli("examples", w8_bundle, "--out", tmp_path / "e").refused("not empty")


def test_the_runtime_needs_no_torch(w8_bundle):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'scipy', 'onnx_ir']));"
        f"import sparkport; print(sparkport.load({str(w8_bundle)!r}).logits([5, 6]).shape);"
        f"from sparkport.__main__ import main; main(['generate', {str(w8_bundle)!r}, '--prompt', 'hi'])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("(2, 300)"), done.stderr

import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparkport
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.generate import lease, prefixes
from sparkport.runtime.generate.drafting import Drafter, Tree
from sparkport.runtime.generate.model import Model
from tests.bundles import float_bundle
from tests.tiny import write_checkpoint

PROMPT = [0, 40, 41, 42, 43, 40, 41, 42, 43, 40]


@pytest.fixture(scope="module", params=["ring", "roll"])
def roomy(request, checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("roomy") / "bundle"
    return float_bundle(checkpoint, out, context=128, chunk=16, draft=8, cache_layout=request.param)


def test_greedy_output_is_the_references_whatever_the_draft(roomy, checkpoint, monkeypatch):
    expected = Reference(open_checkpoint(str(checkpoint))).generate(PROMPT, 40, [1])
    assert len(expected) > 24, "the ring should wrap"
    model = Model(roomy, CpuBackend())
    assert list(model.generate_tokens(PROMPT, 40, speculate=False)) == expected
    assert model.last.tokens_per_pass == 1
    assert list(model.generate_tokens(PROMPT, 40)) == expected

    def half_right(drafter, size, chain):
        """The right path, cut short now and then, with a wrong branch before each of its tokens."""
        made = len(model.last.tokens)
        tree, parent = Tree([expected[made - 1]], [-1]), 0
        for token in expected[made:][: min(made % 4, (size - 1) // 2)]:
            tree.tokens.extend([(token + 1) % 300, token])
            tree.parents.extend([parent, parent])
            parent = len(tree.tokens) - 1
        return tree

    monkeypatch.setattr(Drafter, "draft", half_right)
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


@pytest.mark.parametrize("shorter", [[], [32]])
def test_chats_that_alternate_keep_their_caches_and_their_answers(roomy, checkpoint, tmp_path, shorter):
    settings = {"context": 128, "chunk": 16, "cache_layout": roomy.settings.cache_layout, "shorter_contexts": shorter}
    bundle = float_bundle(checkpoint, tmp_path / "b", **settings) if shorter else roomy
    model, chats = Model(bundle, CpuBackend()), [[{"role": "user", "content": text}] for text in ("one two " * 5, "a")]
    for turn in range(3):
        for chat in chats:
            earlier = len(bundle.tokenizer.encode_chat(chat[:-2], reply=False)) if turn else 0
            fresh = Model(bundle, CpuBackend())
            assert "".join(model.generate(chat, 10)) == "".join(fresh.generate(chat, 10))
            assert model.last.reused_tokens >= earlier
            chat += [{"role": "assistant", "content": "yes"}, {"role": "user", "content": f"and {turn}"}]
            model.logits(PROMPT)
    assert len(model.require_decoder()._cache._saved) == 2, "a chat's next turn takes the place of its last"


def test_the_least_recent_prompts_make_room(tmp_path, monkeypatch):
    def reused(first):
        list(model.generate_tokens([first, *PROMPT], 1))
        return model.last.reused_tokens

    model = Model(float_bundle(write_checkpoint(tmp_path / "m", "llama"), tmp_path / "b"), CpuBackend())
    one = 11 * 4 * 2 * 2 * 32 * 4  # tokens, layers, K and V, heads, their size, bytes
    monkeypatch.setattr(prefixes, "MAX_BYTES", 3 * one)
    assert [reused(first) for first in (5, 6, 7, 8, 9, 7, 5)] == [0, 0, 0, 0, 0, 10, 0]
    assert len(model.require_decoder()._cache._engine._saved) == 3


def test_threads_take_turns_and_each_gets_its_own_results(roomy):
    model = Model(roomy, CpuBackend())

    def use(number):
        tokens = list(range(3 + number, 33 + number))
        text = "".join(model.generate(f"question {number}", 15))
        return text, model.last.tokens, model.logits(tokens).tolist()

    alone = list(map(use, range(12)))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(use, range(12))) == alone


def test_an_unfinished_generation_blocks_nobody_and_goes_on_rightly(roomy, monkeypatch):
    monkeypatch.setattr(lease, "_IDLE_SECONDS", 0.01)
    model, prompts = Model(roomy, CpuBackend()), [PROMPT, [*PROMPT[:4], 7, 8]]
    expected = [list(model.generate_tokens(prompt, 20)) for prompt in prompts]
    pairs = list(zip(*(model.generate_tokens(prompt, 20) for prompt in prompts), strict=True))
    assert pairs == list(zip(*expected, strict=True))
    left = model.generate_tokens(prompts[0], 20)
    first = next(left)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(list, model.generate_tokens(prompts[1], 20)).result(60) == expected[1]
    assert [first, *left] == expected[0]


@pytest.mark.parametrize(
    "wrong",
    [
        *({"max_tokens": count} for count in (2.5, True, "5", 0, float("nan"))),
        {"top_k": 1.5},
        {"seed": 0.5},
        {"temperature": float("inf")},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"stop": ""},
        {"stop": [3]},
        {"thinking": "maybe"},
        {"json_schema": "{}"},
        {"tool_choice": "required"},
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_at_the_call(fp32_bundle, wrong):
    with pytest.raises(sparkport.SparkportError, match=next(iter(wrong))):
        sparkport.load(fp32_bundle).generate("hi", **wrong)


def test_numpys_numbers_are_numbers(fp32_bundle):
    model = sparkport.load(fp32_bundle)
    list(model.generate("hi", np.int64(3), temperature=np.float32(0)))
    assert len(model.last.tokens) == 3


def test_a_seed_repeats_and_speculation_does_not_change_it(fp32_bundle):
    model = sparkport.load(fp32_bundle)
    runs = [(1, True), (1, False), (2, True)]
    texts = ["".join(model.generate("hi", 20, temperature=3, seed=seed, speculate=on)) for seed, on in runs]
    assert texts[0] == texts[1] != texts[2]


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
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n\n/help\n/rest\nmore\n/reset\nhi\n/exit\nunheard\n"))
    run = cli("generate", roomy.folder, "--max-tokens", 3)
    assert run.status == 0 and run.err.count("decode 3 tokens") == 3
    assert "/reset  forget" in run.err and "no command /rest" in run.err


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
        np.testing.assert_equal(read(call["outputs"]), dict(outputs))
    assert cli("examples", w8_bundle, "--out", tmp_path / "e").refused("not empty")


def test_the_runtime_needs_no_torch(w8_bundle):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'scipy', 'onnx_ir']));"
        f"import sparkport; print(sparkport.load({str(w8_bundle)!r}).logits([5, 6]).shape);"
        f"from sparkport.__main__ import main; main(['generate', {str(w8_bundle)!r}, '--prompt', 'hi'])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("(2, 300)"), done.stderr

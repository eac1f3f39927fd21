"""From a bundle to an app: the chat sample, and trained models in stock genai."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import sparkport
from sparkport.api import choices
from sparkport.validate.held_out import HELD_OUT_TEXTS
from tests.packages import bundle_two_turns, two_turns
from tests.tiny import SHARED, SMOL, needs_shared

SAMPLE = Path(__file__).parents[2] / "samples/chat.py"
QUESTIONS = ("Tell me a long story about a dog.", "And what did the cat do?")
ON_QNN = """
import json, sys, onnxruntime_qnn as qnn
from sparkport.api import choices
from sparkport.validate.held_out import HELD_OUT_TEXTS
from tests.packages import og, two_turns
og.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
open(sys.argv[1], "w").write(json.dumps(two_turns(*json.loads(sys.argv[2]))[0]))
"""


def chat(package, questions, tokens):
    command = [sys.executable, "-I", SAMPLE, package, "--max-tokens", str(tokens)]
    return subprocess.run(command, input="\n".join(questions).encode(), capture_output=True, check=True)


def bundle_chat(bundle, questions, tokens):
    messages = []
    with sparkport.load(bundle) as model:
        for question in questions:
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": "".join(model.generate(messages, tokens))})
    return "".join(message["content"] + "\n" for message in messages[1::2])


def turns(bundle):
    tokenizer = sparkport.load(bundle).bundle.tokenizer
    return [tokenizer.encode_chat([{"role": "user", "content": question}]) for question in QUESTIONS]


def test_the_sample_makes_room_and_survives_a_question_that_is_too_long(make, w8_bundle):
    run = chat(make("package", w8_bundle, "--cpu"), ["on", "x" * 60, "the rest of it"], 4)
    # The stream drops bytes that are no UTF-8, which random weights are full of.
    assert run.stdout.decode().startswith(bundle_chat(w8_bundle, ["on"], 4).replace("\ufffd", ""))
    assert b"the context has 48" in run.stderr and b"oldest turn was dropped" in run.stderr


@needs_shared
def test_the_sample_answers_two_turns_as_the_bundle_does(make):
    bundle = make("build", "--model", SHARED / "models/spark-tiny", "--recipe", "fp32", "--context", 128, "--draft", 0)
    assert chat(make("package", bundle, "--cpu"), QUESTIONS, 12).stdout.decode() == bundle_chat(bundle, QUESTIONS, 12)


@pytest.mark.slow
@needs_shared
def test_spark_tiny_on_the_cpu_and_the_emulator(make, emulator, tmp_path):
    bundle = make("build", "--model", SHARED / "models/spark-tiny", "--context", 256, "--calibration-tokens", 2048)
    first, second = turns(bundle)
    script = first + second[5:] * 2, second, 24  # the first prompt alone wraps the ring of 31
    assert len(script[0]) > 32
    assert two_turns(make("package", bundle, "--cpu"), *script)[0] == bundle_two_turns(bundle, *script)
    package, result = make("package", bundle, "--soc", "8elite", "--no-share-weights"), tmp_path / "tokens.json"
    arguments = [result, json.dumps([str(package), *script])]
    subprocess.run(
        [sys.executable, "-c", ON_QNN, *arguments], cwd=SAMPLE.parents[1], check=False
    )  # QNN can crash at exit
    assert json.loads(result.read_text()) == bundle_two_turns(bundle, *script, "qnn")


@pytest.mark.slow
def test_smollm2_on_the_cpu(make):
    bundle = make("build", "--model", SMOL, "--context", 256, "--calibration-tokens", 2048)
    package = make("package", bundle, "--cpu")
    tokens, chosen_after = two_turns(package, *turns(bundle), 24)
    model = sparkport.load(bundle)
    logits, stop = model.logits(tokens), model.bundle.manifest.chat.stop
    # Two tokens can share the highest 16-bit logit, and then either is the greedy one.
    assert len(chosen_after) > 24
    assert [at for at in chosen_after if logits[at, tokens[at + 1]] < logits[at].max()] == []
    for first in (at for at in chosen_after if at - 1 not in chosen_after):
        answer = [tokens[at + 1] for at in range(first, first + 24) if at in chosen_after]
        assert not any(token in stop for token in answer[:-1]) and (answer[-1] in stop or len(answer) == 24)
    assert chat(package, QUESTIONS, 12).stdout.decode() == bundle_chat(bundle, QUESTIONS, 12)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("backend", ["cpu", "qnn"])
def test_spark_tinys_client_takes_turns_back_past_its_window_and_fills_its_contexts(
    cli, make, emulator, monkeypatch, backend
):
    monkeypatch.setattr(choices, "SHORTER_CONTEXTS", (256,))
    bundle = make("build", "--model", SHARED / "models/spark-tiny", "--context", 672, "--calibration-tokens", 2048)
    target = ["--cpu"] if backend == "cpu" else ["--soc", "8elite", "--no-share-weights"]
    package = make("package", bundle, *target)
    checks = cli("gate", package, "--backend", backend, "--no-emulator", "--json").json["checks"]
    print(*(check["detail"] for check in checks if check["name"] in ("rewinding", "speculation")))
    assert {"rewinding", "speculation", "template"} <= {check["name"] for check in checks if check["passed"]}
    with sparkport.load(package, backend) as model, sparkport.load(bundle, backend) as right:
        text = model.tokenize((HELD_OUT_TEXTS / "english.txt").read_text("utf-8"))
        for prompt, reused in ((text[:600], 0), (text[:600], 599), (text[:560] + text[700:740], 560)):
            answer = list(model.generate_tokens(prompt))
            assert (model.last.reused_tokens, model.last.finish) == (reused, "context")
            assert model.last.tokens_per_pass > 1.2
        logits = right.logits(prompt + answer)[599:-1]
    assert (logits.max(1) - logits[range(72), answer]).max() < 0.1

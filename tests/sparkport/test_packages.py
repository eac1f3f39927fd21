"""A package wherever a bundle goes: load, generate, eval, bench, report, info and gate."""

import json
import shutil
import threading

import numpy as np
import pytest

import sparkport
from sparkport import api
from sparkport.api import choices
from tests.clients.scripts import SCHEMA, TOOLS
from tests.conftest import SMALL
from tests.packages import some_tokens

TOKENS = [*some_tokens(20), 1, *some_tokens(27, 1)]  # with a stop token in the middle


@pytest.fixture(scope="module")
def package(make, w8_bundle):
    return make("package", w8_bundle, "--cpu")


@pytest.fixture(scope="module")
def models(package, w8_bundle):
    with sparkport.load(package) as packaged, sparkport.load(w8_bundle) as bundle:
        yield packaged, bundle


def test_logits_and_scores_are_the_bundles_up_to_a_full_context(models):
    np.testing.assert_allclose(*(model.logits(TOKENS) for model in models), atol=0.03)
    np.testing.assert_allclose(*([x.logprob for x in model.scores(TOKENS[:9])] for model in models), atol=0.03)


def test_answers_are_the_bundles_and_a_second_one_reuses_the_prompt(models):
    for model in (*models, *models):
        "".join(model.generate("the rest", 9))
    ours, right = (model.last for model in models)
    assert (ours.tokens, ours.message, ours.finish) == (right.tokens, right.message, "max_tokens")
    assert ours.reused_tokens == ours.prompt_tokens - 1 == right.prompt_tokens - 1 and ours.tokens_per_pass >= 1


@pytest.mark.parametrize(
    "options", [{"temperature": 1, "seed": 4}, {"json_schema": SCHEMA["properties"]["city"]}], ids=str
)
def test_an_answer_goes_on_after_another_came_between(models, options):
    model = models[0]
    whole, pieces = "".join(model.generate("on", 12, **options)), model.generate("on", 12, **options)
    first = next(pieces)
    "".join(model.generate("something else", 2))
    assert first + "".join(pieces) == whole != first


def test_eval_bench_and_info(cli, package, w8_bundle):
    ours, right = (api.evaluate(folder, windows=2, window_tokens=24, position=10) for folder in (package, w8_bundle))
    assert ours.tokens_sha256 == right.tokens_sha256 and ours.kl == pytest.approx(right.kl, rel=0.3)
    timed = cli("bench", package, "--runs", 2, "--json").json
    assert timed["prompt_tokens"] == 16 and timed["tokens_per_pass"] >= 1 and timed["decode_tokens_per_second"] > 0
    assert cli("bench", package, "--ops").refused("--ops")
    assert api.info(package).settings.draft == 4


@pytest.mark.slow
def test_the_gate_asks_cases_and_the_report_shows_them(cli, package, tmp_path):
    folder = shutil.copytree(package, tmp_path / "package")
    (tmp_path / "cases.json").write_text(json.dumps([{"name": "mine", "prompt": "on", "expect": "x", "max_tokens": 4}]))
    result = cli("gate", folder, "--cases", tmp_path / "cases.json", "--json").json
    passed = {check["name"] for check in result["checks"] if check["passed"]}
    assert {"template", "rewinding", "speculation"} <= passed and "chat" not in passed
    assert [case["output_tokens"] for case in result["cases"]] == [4]
    assert api.report(folder, out=tmp_path / "page.html").verdict == "Failed"
    assert all(word in (tmp_path / "page.html").read_text("utf-8") for word in ("mine", "sample", "speculation"))


def test_what_cannot_be_done_is_refused(cli, package, w8_bundle, tmp_path):
    out, tools = ("--out", tmp_path / "out"), tmp_path / "tools.json"
    tools.write_text(json.dumps(TOOLS))
    assert cli("package", w8_bundle, "--soc", "8elite", "--soc", "8gen3", *out).refused("one chip")
    assert cli("package", w8_bundle, "--cpu", "--system", "x" * 50, *out).refused("context 48")
    assert cli("package", w8_bundle, "--cpu", "--tools", tools, *out).refused("puts no tools")
    assert cli("package", w8_bundle, "--cpu", "--format", "bundle", "--system", "x", *out).refused("genai package")
    assert cli("generate", package, "--prompt", "Hi", "--backend", "adb://").refused("genai runs on this machine")
    damaged = shutil.copytree(package, tmp_path / "damaged")
    (damaged / "host.data").write_bytes(bytes((damaged / "host.data").stat().st_size))
    assert cli("generate", damaged, "--prompt", "Hi").refused("host.data")


@pytest.mark.slow
def test_every_config_loads_all_the_graphs_of_a_shared_binary(cli, make, checkpoint, emulator, monkeypatch):
    """QNN's plugin keeps a graph that no session took, and refuses to load its binary again."""
    monkeypatch.setattr(choices, "SHORTER_CONTEXTS", (24,))
    bundle = make("build", "--model", checkpoint, "--calibration-tokens", 256, *SMALL)
    package = make("package", bundle, "--soc", "8elite", "--system", "Hi")
    graphs = {file.name for file in package.glob("*.onnx") if b"EPContext" in file.read_bytes()}
    assert len(graphs) == 7 and len(list(package.glob("*_qnn.bin"))) == 2
    for name in ("genai_config.json", "client_config_24.json", "client_config_48.json"):
        [stages] = json.loads((package / name).read_text())["model"]["decoder"]["pipeline"]
        assert sorted(stage["filename"] for stage in stages.values() if stage["filename"] in graphs) == sorted(graphs)
    checks = cli("gate", package, "--no-emulator", "--json").json["checks"]
    assert {"config", "binaries", "logits", "rewinding", "speculation"} <= {c["name"] for c in checks if c["passed"]}
    assert cli("generate", package, "--prompt", "Hi").refused("is for 8elite", "--cpu")
    assert api.info(make("package", bundle, "--cpu", "--context", 24)).settings.shorter_contexts == ()


@pytest.mark.slow
def test_it_is_served(package, models):
    import openai

    answers = []

    def ask(server):
        def run():
            try:
                client = openai.OpenAI(base_url=server.url, api_key="none")
                question = [{"role": "user", "content": "on"}]
                options = {"model": "m", "messages": question, "max_tokens": 5, "temperature": 0, "logprobs": True}
                answers.append(client.chat.completions.create(**options))
            finally:
                server.stop()

        threading.Thread(target=run).start()

    api.serve(package, port=0, on_ready=ask)
    "".join(models[1].generate("on", 5))
    assert answers[0].choices[0].message.reasoning_content == models[1].last.message.reasoning_content
    assert answers[0].usage.completion_tokens == 5

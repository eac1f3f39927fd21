import json
import re
import urllib.request

import psutil
import pytest

import sparkport

pytestmark = pytest.mark.slow

QUESTION = "你好, café"


@pytest.fixture(scope="module")
def bundle(windows):
    """The 8 Gen 1 shares no weights, so the emulator can load the very binaries that ship."""
    windows.ok("build --model ../model --quick --context 96 --chunk 32 --draft 0 --soc 8gen1 --out ../bundle")
    return windows.work / "bundle"


def test_the_main_job_runs_on_the_emulator(windows):
    exported = windows.python("-m", "export.spark", "--model", "../model", "--context", 16, "--out", "../floats")
    assert exported.status == 0, exported.err
    windows.ok("calibrate ../floats --quick --calibration-tokens 512 --out ../rounded")
    parity = windows.ok("verify ../rounded --backend qnn --min-snr 25 --out ../parity.json")
    assert parity["where"] == "emulated"


def test_a_bundle_and_its_package_pass_their_gates(windows, bundle):
    assert [path.name for path in bundle.glob(".*")] == []
    assert windows.ok("gate ../bundle --backend qnn --cases ../cases.json --windows 2")["complete"]
    windows.ok("package ../bundle --soc 8gen1 --out ../package")
    assert windows.ok("gate ../package --backend qnn")["complete"]
    assert windows.ok("generate ../package --backend qnn --prompt Hi --max-tokens 2")["tokens"]


def test_a_piped_chat_is_read_as_utf8(windows, bundle):
    run = windows.python(
        "-m", "sparkport", "generate", "../bundle", "--max-tokens", 4, "--temperature", 0, stdin=QUESTION
    )
    with sparkport.load(bundle) as model:
        "".join(model.generate(QUESTION, max_tokens=4, temperature=0))
    assert run.status == 0 and re.search(rf"\b{model.last.prompt_tokens} ", run.err), run.err


def test_a_served_bundle_answers_and_stays_whole_when_it_is_built_again(windows, bundle):
    def ask():
        body = json.dumps({"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 4, "temperature": 0})
        request = urllib.request.Request(
            f"{address}/chat/completions", body.encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)["choices"][0]["message"]

    with windows.start("-m", "sparkport", "serve", "../bundle", "--port", 0) as server:
        try:
            address = re.search(r"http://\S+/v1", next(line for line in server.stderr if "Serving at" in line))[0]
            before = ask()
            line = "build --model ../model --recipe fp32 --context 32 --out ../bundle"
            assert windows.python("-m", "sparkport", *line.split()).refused("in use")
            assert ask() == before
        finally:
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()
    assert windows.ok("info ../bundle")


def test_the_tests_of_files_and_processes_pass(windows):
    files = (
        "runtime/test_files.py",
        "runtime/test_locking.py",
        "runtime/test_publishing.py",
        "export/test_publishing.py",
    )
    run = windows.python("-m", "pytest", "-q", "-p", "no:cacheprovider", *(f"tests/{name}" for name in files))
    assert run.status == 0, run.out[-6000:]

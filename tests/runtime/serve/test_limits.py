"""Access, limits and load, on servers that the tests start on loopback."""

import http.client
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest

from sparkport.runtime.errors import BackendError
from sparkport.runtime.generate.sampling import Sampler
from tests.talking import TOOLS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

PAGE = "http://localhost:3000"


def send(url, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    return connection


def status(*request, **headers):
    response = send(*request, **headers).getresponse()
    body = json.loads(response.read())
    assert response.status == 200 or body["error"].keys() == {"message", "type", "param", "code"}
    return response.status


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def gate(monkeypatch):
    """Holds each token until it is set. `tokens` counts those that came to it."""
    gate, pick = threading.Event(), Sampler.__call__
    gate.tokens = 0

    def held(sampler, logits):
        gate.tokens += 1
        assert gate.wait(60)
        return pick(sampler, logits)

    monkeypatch.setattr(Sampler, "__call__", held)
    yield gate
    gate.set()


def test_a_web_page_is_kept_out_unless_allowed(server, serving):
    assert status(server.url, "GET", "/v1/models", Host="localhost:8000") == 200
    assert status(server.url, "GET", "/v1/models", Host="rebound.example:8000") == 403
    assert status(server.url, "POST", "/v1/completions", '{"prompt": "a"}', Origin=PAGE) == 403
    with serving(allow_origin=PAGE + "/") as allowing:
        asking = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
        for method, headers in (("OPTIONS", asking), ("POST", {})):
            response = send(allowing.url, method, "/v1/completions", '{"prompt": "a"}', Origin=PAGE, **headers)
            assert response.getresponse().getheader("Access-Control-Allow-Origin") == PAGE
        assert status(allowing.url, "GET", "/v1/models", Origin="null") == 403


def test_a_key_is_needed_where_one_is_set(serving):
    with serving(api_key="secret") as server:
        assert server.client.models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="secreT").models.list()
        assert status(server.url, "POST", "/v1/completions", '{"prompt": "a"}') == 401


def test_what_cannot_be_served_is_refused_at_the_start(cli, server, talking, monkeypatch):
    assert cli("serve", talking[1], "--port", urlsplit(server.url).port).refused("Cannot listen", "--port")
    monkeypatch.setattr("sparkport.runtime.serve.server.listen", lambda *_: pytest.fail("it should not listen"))
    assert cli("serve", talking[1], "--host", "0.0.0.0").refused("--api-key")
    assert cli("serve", talking[1], "--api-key", "").refused("empty")
    assert cli("serve", talking[1], "--allow-origin", "localhost").refused("http://localhost:3000")


def test_every_error_has_openais_form(server, monkeypatch):
    for body in ("{", "[]", b"\xff", "[" * 5000, '{"prompt": "\\ud800"}', '{"prompt": [[1], []]}', '{"prompt": [1.5]}'):
        assert status(server.url, "POST", "/v1/completions", body) == 400
    assert status(server.url, "POST", "/v1/embeddings") == 404
    assert status(server.url, "GET", "/v1/completions") == 405
    assert status(server.url, "POST", "/v1/completions", Content_Length=str(2**21)) == 413
    assert status(server.url, "POST", "/v1/completions", iter([b" " * (2**20 + 16 * 160 + 1)])) == 413

    def fail(*_):
        raise BackendError("The NPU has gone.")

    monkeypatch.setattr(Sampler, "__call__", fail)
    assert status(server.url, "POST", "/v1/completions", '{"prompt": "a"}') == 500
    with pytest.raises(openai.APIError, match="The model failed"):
        list(server.client.completions.create(model="any", prompt="a", echo=True, stream=True))


def test_tools_that_the_model_would_never_see_are_refused(serving, fp32_bundle):
    with serving(fp32_bundle) as server, pytest.raises(openai.BadRequestError, match="takes no tools"):
        server.client.chat.completions.create(model="any", messages=[{"role": "user", "content": "hi"}], tools=TOOLS)


def test_twenty_clients_each_get_their_own_answer_or_429(serving, gate):
    def ask(number):
        try:
            request = {"model": "any", "prompt": f"the {number}", "temperature": 0, "max_tokens": 10}
            if number % 2:
                return server.client.completions.create(**request).choices[0].text
            return "".join(chunk.choices[0].text for chunk in server.client.completions.create(**request, stream=True))
        except openai.RateLimitError as refusal:
            assert "queue of 14 is full" in refusal.message
            return None

    with serving(queue=14) as server, ThreadPoolExecutor(20) as clients:
        asking = [clients.submit(ask, number) for number in range(20)]
        wait_for(lambda: sum(future.done() for future in asking) == 5)
        gate.set()
        answers = {number: text for number, future in enumerate(asking) if (text := future.result()) is not None}
        assert len(answers) == 15 and len(set(answers.values())) > 5
        assert answers == {number: ask(number) for number in answers}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_its_generation_and_leaves_the_queue(serving, gate, stream):
    body = json.dumps({"prompt": "a", "max_tokens": 150, "logit_bias": {"1": -100}, "stream": stream})
    with serving(queue=1) as server:
        running = send(server.url, "POST", "/v1/completions", body)
        wait_for(lambda: gate.tokens)
        waiting = send(server.url, "POST", "/v1/completions", body)
        wait_for(lambda: server._worker._admitted == 2)
        running.close()
        waiting.close()
        wait_for(lambda: server._worker._admitted == 1)
        assert status(server.url, "GET", "/v1/models") == 200
        gate.set()
        assert status(server.url, "POST", "/v1/completions", '{"prompt": "a", "max_tokens": 1}') == 200
        assert (gate.tokens, server.requests) == (2, 2)


@pytest.mark.skipif(os.name == "nt", reason="it sends SIGINT")
def test_the_command_serves_without_torch_until_it_is_interrupted(talking):
    program = (
        "import signal, sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'scipy', 'onnx_ir']));"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"from sparkport.__main__ import main; main(['serve', {str(talking[1])!r}, '--port', '0', '--json'])"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        try:
            url = process.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            body = '{"prompt": "a", "logprobs": 1, "response_format": {"type": "json_object"}}'
            assert status(url, "POST", "/v1/completions", body) == 200
        finally:
            process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, json.loads(out), err) == (0, {"url": url, "requests": 1}, "")

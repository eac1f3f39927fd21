"""A dead back end, stalled clients, odd requests and Ctrl-C, against servers that the tests start on loopback."""

import contextlib
import copy
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter
from urllib.parse import urlsplit

import psutil
import pytest

from sparkport.runtime.serve import connections
from tests.runtime.serve.test_limits import gate, send, status, wait_for  # noqa: F401
from tests.talking import PARAMETERS, TOOLS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

ONE_TOKEN = "POST", "/v1/completions", '{"prompt": [0], "max_tokens": 1}'


def test_a_dead_worker_is_replaced_and_health_tells_the_truth(serving, w8_bundle, emulator, tmp_path):
    def kill_worker():
        (process := server.model._backend._worker._process).kill()
        process.wait()

    bundle = shutil.copytree(w8_bundle, tmp_path / "bundle")
    with serving(bundle, backend="qnn") as server:
        assert status(server.url, "GET", "/health") == 200
        kill_worker()
        assert status(server.url, *ONE_TOKEN) == 200
        for prompt in ([0, 5, 6], [0, 7], [0, 5, 6, 7]):
            usage = server.client.completions.create(model="any", prompt=prompt, max_tokens=1).usage
        assert usage.prompt_tokens_details.cached_tokens == 3, "a worker keeps earlier prompts too"
        kill_worker()
        bundle.rename(tmp_path / "away")
        for request in (("GET", "/health"), ("GET", "/v1/models"), ONE_TOKEN):
            assert status(server.url, *request) == 503
        (tmp_path / "away").rename(bundle)
        wait_for(lambda: status(server.url, "GET", "/health") == 200)


def connect(server, sent=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.settimeout(60)
    client.connect(("127.0.0.1", urlsplit(server.url).port))
    client.sendall(sent)
    return client


def is_dropped(client):
    with client, contextlib.suppress(ConnectionError):
        return not client.recv(1)
    return True


def test_a_client_that_stalls_is_dropped_and_one_that_waits_for_the_model_is_not(serving, monkeypatch, gate):  # noqa: F811
    monkeypatch.setattr(connections, "CLIENT_SECONDS", 0.5)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 50\r\n\r\n{"
    with serving() as server:
        patient = send(server.url, *ONE_TOKEN)
        assert all(map(is_dropped, [connect(server, sent) for sent in (b"", head[:20], head)]))
        gate.set()
        assert patient.getresponse().status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_is_dropped(serving, monkeypatch, stream):
    monkeypatch.setattr(connections, "CLIENT_SECONDS", 0.5)
    body = json.dumps({"prompt": [7] * 150, "echo": True, "logprobs": 20, "max_tokens": 0, "n": 4, "stream": stream})
    with serving() as server:
        server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        with connect(server, (head + body).encode()):
            wait_for(lambda: server.requests)
            wait_for(lambda: not server._server.server_state.connections)


def test_idle_connections_make_room_for_a_request(serving, monkeypatch):
    monkeypatch.setattr(connections, "MAX_WAITING", 3)
    monkeypatch.setattr(connections, "CLIENT_SECONDS", 600)
    with serving() as server, contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(server)) for _ in range(5)]
        assert status(server.url, *ONE_TOKEN) == 200
        assert is_dropped(idle[0])


@contextlib.contextmanager
def command(bundle, before=""):
    """The server's process, and its address."""
    program = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {before}"
    program += f"from sparkport.__main__ import main; main(['serve', {str(bundle)!r}, '--port', '0'])"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stderr.readline().split()[-1]
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="it sends SIGINT")
def test_ctrl_c_ends_running_and_waiting_requests_quietly(talking):
    body = json.dumps({"prompt": "a", "max_tokens": 150, "n": 128, "logit_bias": {"1": -100}, "stream": True})
    with command(talking[1]) as (process, url):
        clients = [send(url, "POST", "/v1/completions", body) for _ in range(4)]
        assert clients[0].getresponse().status == 200
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait(60)) == ("", 0)


CALLED = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "now", "arguments": "{}"}}]}
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}, CALLED, {"role": "tool", "content": "1"}]
FORM = {"type": "json_schema", "json_schema": {"name": "a", "schema": PARAMETERS}}
ITEMS = [{"role": "user", "content": "hi"}, {"type": "function_call", "call_id": "a", "name": "now", "arguments": "{}"}]
SOUND = [
    ("chat/completions", {"messages": MESSAGES, "tools": TOOLS, "logprobs": True}),
    ("chat/completions", {"messages": MESSAGES[:1], "tools": TOOLS, "tool_choice": "required"}),
    ("chat/completions", {"messages": MESSAGES[:1], "response_format": FORM}),
    ("completions", {"prompt": ["a", [5, 6]], "echo": True, "logprobs": 1, "stop": ["b"]}),
    ("responses", {"input": ITEMS, "tools": [{"type": "function", **TOOLS[0]["function"]}]}),
    ("responses", {"input": "hi", "text": {"format": {"type": "json_schema", "schema": PARAMETERS}}}),
]
FIELDS = """max_tokens n stream stream_options stop seed temperature top_p top_k min_p logit_bias repetition_penalty
frequency_penalty speculate tool_choice top_logprobs documents chat_template_kwargs continue_final_message instructions
reasoning_effort parallel_tool_calls"""
KEYS = """type role content name enum const pattern format $ref $id $defs allOf anyOf oneOf not items prefixItems
required properties propertyNames patternProperties additionalProperties minimum maximum multipleOf minItems maxLength
x-guidance allowed_tools tools 5 -1 enable_thinking bos_token"""
ODD = [None, True, False, 0, 1, 2, -1, 0.5, 1e-45, 1e39, -1e308, 2**53 + 1, 2**64, 10**400, float("nan"), "", " ", "a"]
ODD += ["\0", "\ud800", "\ufdd0", "<|end|>", "{{ 1 }}", "(", "(a*)*b", "#", "#/$defs/place", "auto", "object", "tool"]
ODD += ["z" * 5000, [], {}, [[]], [{}], list(range(400)), json.loads("[" * 150 + "]" * 150), TOOLS[1], PARAMETERS]


def odd_value(rng):
    value = copy.deepcopy(rng.choice(ODD))
    return rng.choices([value, [value], {rng.choice(KEYS.split()): value}], [4, 1, 1])[0]


def containers(value):
    inner = value.values() if isinstance(value, dict) else value
    return [value, *(found for item in inner if isinstance(item, dict | list) for found in containers(item))]


def odd_request(rng):
    """A sound request with a few values changed, added or taken out, at any depth."""
    route, body = json.loads(json.dumps(rng.choice(SOUND)))
    body |= {"max_tokens": 12, "stream": rng.random() < 0.3, "seed": 0}
    for place in rng.choices([*containers(body), *[body] * 8], k=rng.choice([1, 1, 2, 3])):
        if isinstance(place, list):
            place[rng.randint(0, len(place)) :] = [odd_value(rng)]
        elif place and rng.random() < 0.1:
            del place[rng.choice(list(place))]
        else:
            names = (FIELDS if place is body else KEYS).split()
            place[rng.choice(list(place) if place and rng.random() < 0.3 else names)] = odd_value(rng)
    text = json.dumps(body)
    return f"/v1/{route}", text[: rng.randrange(len(text))] if rng.random() < 0.02 else text


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
@pytest.mark.parametrize("count", [150, pytest.param(2000, marks=pytest.mark.slow)])
def test_no_odd_request_gives_500_or_ends_the_server(talking, count):
    rng, statuses = random.Random(count), Counter()
    with command(talking[1], "import resource; resource.setrlimit(resource.RLIMIT_AS, (2 << 30,) * 2);") as started:
        process, url = started
        for _ in range(count):
            path, body = odd_request(rng)
            response = send(url, "POST", path, body).getresponse()
            assert b"server_error" not in response.read() and response.status in (200, 400), (path, body[:2000])
            statuses[response.status] += 1
        assert status(url, *ONE_TOKEN) == 200 and min(statuses.values()) > count / 10
        print(dict(statuses), f"{psutil.Process(process.pid).memory_info().rss >> 20} MiB")

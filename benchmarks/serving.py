"""The memory of a server that this starts on loopback, over many requests of every kind from twenty clients."""

import argparse
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import psutil

CLIENTS = 20


def ask(client: openai.OpenAI, number: int) -> None:
    chat = partial(client.chat.completions.create, messages=[{"role": "user", "content": f"Tell me about {number}."}])
    common = {"model": "any", "max_tokens": 8, "seed": number}
    match number % 5:
        case 0:
            chat(**common, logprobs=True, top_logprobs=5)
        case 1:
            list(chat(**common, stream=True))
        case 2:
            schema = {"type": "object", "properties": {f"key{number}": {"type": "integer"}}}
            chat(**common, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})
        case 3:
            client.completions.create(**common, prompt=f"The number {number} is", echo=True, logprobs=1)
        case 4:
            with chat(**common | {"max_tokens": None}, stream=True) as stream:
                next(stream)  # and hang up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--requests", type=int, default=1000)
    options = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    command = [sys.executable, "-m", "sparkport", "serve", options.bundle, "--port", "0"]
    server = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        announcement = server.stderr.readline()
        if not announcement.startswith("Serving at"):
            sys.exit(announcement)
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=announcement.split()[-1], api_key="none", max_retries=0, http_client=direct)
        with ThreadPoolExecutor(CLIENTS) as clients:
            for done in range(100, options.requests + 1, 100):
                list(clients.map(partial(ask, client), range(done - 100, done)))
                print(f"{done} requests: {server.memory_info().rss / 2**20:.1f} MiB", flush=True)
    finally:
        server.terminate()
        print(server.communicate()[1], end="", file=sys.stderr)


if __name__ == "__main__":
    main()

import contextlib
import queue
import threading

import openai
import pytest

from sparkport.api.serving import serve
from tests.talking import talking_bundle


@pytest.fixture(scope="session")
def talking(tmp_path_factory):
    return talking_bundle(tmp_path_factory.mktemp("talking"))


@pytest.fixture(scope="session")
def serving(talking):
    @contextlib.contextmanager
    def serving(bundle=talking[1], **flags):
        """A server on a free port of loopback, with the official client as its `client`."""
        ready = queue.Queue()
        thread = threading.Thread(target=serve, args=[bundle], kwargs={"port": 0, "on_ready": ready.put, **flags})
        thread.start()
        server = ready.get(timeout=60)
        key, direct = flags.get("api_key", "none"), openai.DefaultHttpxClient(trust_env=False)
        try:
            with openai.OpenAI(base_url=server.url, api_key=key, max_retries=0, http_client=direct) as server.client:
                yield server
        finally:
            server.stop()
            thread.join()

    return serving


@pytest.fixture(scope="module")
def server(serving):
    with serving() as running:
        yield running

import pytest

from runtime.backends.qnn import QnnBackend
from runtime.bundle import Bundle
from runtime.forcing import forced_logits
from tests.devices.graphs import TOKENS, write_graph
from tests.tiny import write_checkpoint


@pytest.fixture(scope="session")
def small_bundle(make, tmp_path_factory, emulator):
    """One layer and the head, with binaries of two graphs each for the 8 Elite."""
    model = write_checkpoint(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)
    sizes = ("--context", 16, "--chunk", 8, "--draft", 0)
    return make("build", "--model", model, *sizes, "--quick", "--calibration-tokens", 128, "--soc", "8elite")


@pytest.fixture(scope="session")
def local(emulator):
    with QnnBackend() as backend:
        yield backend


@pytest.fixture(scope="session")
def local_logits(small_bundle, local):
    bundle = Bundle(small_bundle)
    [logits] = forced_logits(bundle, local, [bundle.with_first_token(TOKENS)])
    return logits[-len(TOKENS) :]


@pytest.fixture
def graph(tmp_path):
    return write_graph(tmp_path / 'it\'s "a" $(touch pwned) `graph`')


@pytest.fixture(autouse=True)
def _no_settings_of_the_user(monkeypatch):
    for name in ("TIMEOUT", "SSH", "SSH_DIR", "SSH_PYTHON", "AIHUB_UPLOAD"):
        monkeypatch.delenv(f"SPARKPORT_{name}", raising=False)
    for name in ("ANDROID_SERIAL", "ANDROID_HOME", "QAIRT_SDK_ROOT", "QNN_SDK_ROOT"):
        monkeypatch.delenv(name, raising=False)

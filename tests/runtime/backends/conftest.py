import psutil
import pytest

from sparkport.runtime.backends.common import binary
from sparkport.runtime.backends.qnn import QnnBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.engine.teacher_forcing import forced_logits
from tests.runtime.backends.graphs import TOKENS, eventually, processes_in, write_graph
from tests.runtime.backends.phone import StandIn
from tests.runtime.backends.sshd import serving


@pytest.fixture(scope="session")
def local(emulator):
    with QnnBackend() as backend:
        yield backend


@pytest.fixture(scope="session")
def local_logits(small_bundle, local):
    bundle = Bundle(small_bundle)
    [logits] = forced_logits(bundle, local, [TOKENS])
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


@pytest.fixture
def phone(tmp_path, monkeypatch, emulator):
    phone = StandIn(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin") + ":/usr/bin:/bin")
    monkeypatch.setenv("PHONE", str(phone.folder))
    monkeypatch.setenv("QAIRT_SDK_ROOT", str(phone.sdk))
    monkeypatch.setattr(binary, "_describe", phone.noting_loaders(binary._describe))
    yield phone
    assert {path.name for path in phone.tmp.iterdir()} <= {"sparkport"}
    assert not list(tmp_path.rglob("pwned"))
    assert eventually(lambda: not processes_in(phone.folder))


@pytest.fixture(scope="module")
def running_server(tmp_path_factory, emulator):
    with serving(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture
def server(running_server, monkeypatch):
    monkeypatch.setenv("SPARKPORT_SSH", running_server.client())
    yield running_server
    assert eventually(lambda: not processes_in(running_server.home)), "a process stayed on the device"
    assert not [child for child in psutil.Process().children() if child.name() == "ssh"]
    assert {path.name for path in running_server.home.iterdir()} == {".bashrc", ".sparkport"}


@pytest.fixture
def hub(tmp_path, local, monkeypatch):
    qai_hub = pytest.importorskip("qai_hub")
    from tests.runtime.backends.fake_hub import FakeHub

    (tmp_path / "hub").mkdir()
    hub = FakeHub(tmp_path / "hub", local)
    monkeypatch.setattr(qai_hub, "Client", lambda: hub)
    monkeypatch.setenv("SPARKPORT_AIHUB_UPLOAD", "yes")
    return hub

"""A real OpenSSH server on loopback, with throw-away keys and a home of its own."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.runtime.backends.graphs import eventually


@dataclass
class Server:
    folder: Path
    home: Path
    port: int

    @property
    def backend(self):
        return f"ssh://{getpass.getuser()}@127.0.0.1:{self.port}"

    def client(self, key="user", known_hosts="known_hosts"):
        """A command for SPARKPORT_SSH, which reads nothing of the real user's."""
        config = self.folder / f"config-{key}-{known_hosts}"
        config.write_text(
            f"Host board\n HostName 127.0.0.1\n Port {self.port}\nHost *\n IdentityFile {self.folder / key}\n"
            f" IdentitiesOnly yes\n IdentityAgent none\n UserKnownHostsFile {self.folder / known_hosts}\n"
            " GlobalKnownHostsFile /dev/null\n"
        )
        return f"ssh -F {shlex.quote(str(config))}"


def write_python(folder, packages=True):
    """A Python that has this one's libraries, but not sparkport: it must get by on the runtime that is sent."""
    venv.create(folder, symlinks=True)
    if packages:
        [site] = folder.glob("lib/*/site-packages")
        (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/python"


@contextmanager
def serving(folder):
    sshd = shutil.which("sshd", path=f"/usr/sbin:{os.environ['PATH']}")
    if not sshd or not shutil.which("ssh"):
        pytest.skip("there is no sshd: install openssh-server to test the ssh route")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # its service would, at boot
    for key in ("host", "user", "stranger"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for name, key in (("known_hosts", "host"), ("other_hosts", "stranger")):
        (folder / name).write_text(f"[127.0.0.1]:{port} {(folder / f'{key}.pub').read_text()}")
    home, programs = folder / "home", folder / "bin"
    write_python(home / ".sparkport/venv")
    (home / ".bashrc").write_text("printf 'Welcome to the board'\n")
    programs.mkdir()
    (programs / "python3").symlink_to(Path(sys.executable).resolve())
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        "StrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nPermitUserRC no\n"
        f"DisableForwarding yes\nSetEnv HOME={home} PATH={programs} OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1\n"
    )
    log = folder / "sshd.log"
    log.touch()
    with subprocess.Popen([sshd, "-D", "-f", folder / "sshd_config", "-E", log]) as process:
        try:
            eventually(lambda: "listening" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Server(folder, home, port)
        finally:
            process.terminate()

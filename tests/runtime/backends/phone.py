"""A folder that plays an Android phone, and a QAIRT SDK that holds the stand-ins."""

import json
import shlex
import shutil
import sys
from pathlib import Path

from sparkport.runtime.backends.common import binary as binaries
from sparkport.runtime.files import file_sha256

HERE = Path(__file__).parent
PYTHON = shlex.quote(sys.executable)


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


class StandIn:
    def __init__(self, folder):
        self.folder, self.sdk = folder / "phone", folder / "the 'QAIRT' $(touch pwned)"
        self.tmp = self.folder / "data/local/tmp"
        self.tmp.mkdir(parents=True)
        script(folder / "bin/adb", f'exec {PYTHON} -IS {shlex.quote(str(HERE / "stand_in_adb.py"))} "$@"')
        # The SDK's libraries are empty here, so the emulator must not be sent to them.
        env = f'PHONE_LIBRARY_PATH="$LD_LIBRARY_PATH" LD_LIBRARY_PATH= PYTHONPATH={shlex.quote(str(HERE.parents[2]))}'
        env += f" OPENBLAS_NUM_THREADS=1 HOME={folder}"
        programs = self.sdk / "bin/aarch64-android"
        script(programs / "qnn-net-run", f'{env} exec {PYTHON} -m tests.runtime.backends.stand_in_net_run "$@"')
        script(programs / "qnn-profile-viewer", '[ "$1 $3" = "--input_log --output" ] && cp "$2" "$4"')
        for name in ("Htp", "HtpV79Stub", "System", "HtpNetRunExtensions"):
            script(self.sdk / f"lib/aarch64-android/libQnn{name}.so", "")
        script(self.sdk / "lib/hexagon-v79/unsigned/libQnnHtpV79Skel.so", "")
        (self.sdk / "sdk.yaml").write_text(f"product: QAIRT\nversion: {binaries.compiler_version()}\nbuild_id: 1\n")
        self.set()

    def set(self, soc="SM8750", devices=None, **faults):
        state = {"soc": soc, "devices": {"R5C": "device"} if devices is None else devices, **faults}
        (self.folder / "state.json").write_text(json.dumps(state))
        script(self.folder / "system/bin/getprop", f'[ "$1" != ro.soc.model ] || echo {soc}')
        (self.folder / "calls").write_text("")

    def noting_loaders(self, describe):
        """qnn-net-run reads a binary's graphs and ports from the binary. Its stand-in is left the binary's loader."""

        def noting(graph, loader, file, aliases):
            (self.folder / "loaders").mkdir(exist_ok=True)
            shutil.copyfile(loader, self.folder / "loaders" / file_sha256(file))
            return describe(graph, loader, file, aliases)

        return noting

    def calls(self, word):
        return [line for line in (self.folder / "calls").read_text().splitlines() if word in line]

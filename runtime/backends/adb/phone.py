"""One Android device, through the adb program."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from sparkport.runtime.backends.common.limits import LONGER, time_limit
from sparkport.runtime.backends.common.logs import diagnose
from sparkport.runtime.errors import BackendError

HOME = "/data/local/tmp/sparkport"
_GRACE_SECONDS = 5
_TIMED_OUT = (124, 137)
_LOST = r"(?m)^(adb|error): .*(device offline|device .*not found|no devices|closed|protocol fault|copy response|EOF)"
_STATES = {
    "unauthorized": "has not authorised this computer. Unlock it, and allow USB debugging when it asks",
    "no": "may not be opened by this user. Add a udev rule for it, and join the plugdev group",
    "offline": "is offline. Plug it in again, or run `adb reconnect offline`",
}


class Phone:
    def __init__(self, serial: str) -> None:
        tools = Path(os.environ.get("ANDROID_HOME", ""), "platform-tools")
        program = shutil.which("adb") or (tools.is_absolute() and shutil.which("adb", path=tools))
        if not program:
            raise BackendError(
                "There is no adb on this machine. Install Android's platform tools, and add them to PATH."
            )
        self._command, self.name, self.limit = [program], "adb", time_limit()
        self._quick = max(30, self.limit // 30)
        listing = self._call("list the devices", ["devices"], self._quick)
        self.serial = _choose(listing, serial or os.environ.get("ANDROID_SERIAL", ""))
        self._command, self.name = [program, "-s", self.serial], f"adb://{self.serial}"

    def shell(self, doing: str, script: str) -> str:
        """Run a quick script. It must hold no name of the user's, since a shell reads it."""
        return self._call(doing, ["shell", script], self._quick).strip()

    def execute(self, doing: str, setup: str, command: str) -> None:
        """Run a long command. The device enforces the time limit, so that nothing runs on if the cable is pulled."""
        script = f"{setup} && timeout -s KILL {self.limit} {command}; exit $?"
        self._call(doing, ["shell", script], self.limit + _GRACE_SECONDS)

    def push(self, source: Path, target: str) -> None:
        self._call(f"receive {source.name}", ["push", str(source.absolute()), target], self.limit)

    def pull(self, source: str, folder: Path) -> None:
        self._call("send its results", ["pull", source, str(folder.absolute())], self.limit)

    def _call(self, doing: str, arguments: list[str], seconds: int) -> str:
        # A file and not a pipe: the server that adb may start would hold a pipe open.
        with tempfile.TemporaryFile() as log:
            try:
                command = [*self._command, *arguments]
                done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=seconds)
                status = done.returncode
            except subprocess.TimeoutExpired:
                status = _TIMED_OUT[0]
            log.seek(0)
            output = log.read().decode(errors="replace").replace("\r\n", "\n")
        if status == 0:
            return output
        if "no space left" in output.lower():
            cause = f"it is full. Free some space on it; `adb shell rm -r {HOME}` removes all that sparkport keeps."
        elif status in _TIMED_OUT:
            cause = f"it hung, or was killed for want of memory. Restart the device. {LONGER}"
        elif re.search(_LOST, output) or (status == 255 and not diagnose(output)):
            cause = "the connection dropped. Check the cable."
        else:
            cause = f"it ended with status {status}.{diagnose(output) or ' ' + output.strip()[-300:]}"
        raise BackendError(f"{self.name} could not {doing}: {cause}")


def _choose(listing: str, serial: str) -> str:
    states = dict(re.findall(r"^([^\t\n]+)\t(\w+)", listing, re.MULTILINE))
    if not states:
        raise BackendError("adb sees no device. Plug one in, and switch on USB debugging in its developer options.")
    choices = ", ".join(f"adb://{name}" for name in states)
    if serial and serial not in states:
        raise BackendError(f"adb sees no device {serial!r}. Choose from: {choices}.")
    if not serial and len(states) > 1:
        raise BackendError(f"adb sees several devices. Choose one with --backend: {choices}.")
    serial = serial or next(iter(states))
    if (state := states[serial]) != "device":
        raise BackendError(f"The device {serial} {_STATES.get(state, f'is in {state} mode. Start Android on it')}.")
    return serial

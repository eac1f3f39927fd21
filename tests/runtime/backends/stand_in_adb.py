"""Stands in for adb. The phone is the folder $PHONE, and its shell is a real one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

PHONE = Path(os.environ["PHONE"])
STATE = json.loads((PHONE / "state.json").read_text())
TMP = "/data/local/tmp"


def on_phone(path):
    if not path.startswith(f"{TMP}/sparkport/") or ".." in path:
        sys.exit(f"adb: error: {path}: Permission denied")
    return Path(f"{PHONE}{path}")


def copy(source, target):
    target = target / source.name if target.is_dir() else target
    if not source.exists():
        sys.exit(f"adb: error: cannot stat '{source}': No such file or directory")
    if source.is_dir():
        shutil.copytree(source, target)
    else:
        shutil.copyfile(source, target)  # without its mode, as from Windows


def main(arguments):
    with (PHONE / "calls").open("a") as calls:
        print(json.dumps(arguments), file=calls)
    if arguments == ["devices"]:
        print("* daemon started successfully\nList of devices attached")
        print("".join(f"{serial}\t{state}\r\n" for serial, state in STATE["devices"].items()))
        return 0
    flag, serial, verb, *rest = arguments
    assert flag == "-s"
    runs = (PHONE / "calls").read_text().count("--retrieve_context")
    if STATE["devices"].get(serial) != "device" or runs > STATE.get("unplug_after", runs):
        sys.exit(f"adb: device '{serial}' not found")
    if verb == "shell":
        [script] = rest
        env = {"PATH": f"{PHONE}/system/bin:/usr/bin:/bin", "PHONE": str(PHONE)}
        return subprocess.run(["sh", "-c", script.replace(TMP, f"{PHONE}{TMP}")], cwd=PHONE, env=env).returncode
    source, target = rest
    if verb == "pull":
        return copy(on_phone(source), Path(target))
    assert verb == "push"
    if STATE.get("full"):
        on_phone(target).write_bytes(b"half")
        sys.exit(f"adb: error: failed to copy '{source}' to '{target}': remote write failed: No space left on device")
    return copy(Path(source), on_phone(target))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

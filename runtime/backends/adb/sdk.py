"""The user's QAIRT SDK, from which a phone gets qnn-net-run and its libraries."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from sparkport.runtime.errors import BackendError
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.text import read_text

GET_IT = "Download the Qualcomm AI Runtime (QAIRT) SDK, and set QAIRT_SDK_ROOT to the folder that holds sdk.yaml."
VIEWER = "qnn-profile-viewer"


@dataclass(frozen=True)
class Sdk:
    root: Path
    version: str

    def files(self, chip: Chip) -> list[Path]:
        programs, libraries = self.root / "bin/aarch64-android", self.root / "lib/aarch64-android"
        names = ("Htp", f"HtpV{chip.htp}Stub", "System", "HtpNetRunExtensions")
        needed = [
            programs / "qnn-net-run",
            *(libraries / f"libQnn{name}.so" for name in names),
            self.root / f"lib/hexagon-v{chip.htp}/unsigned/libQnnHtpV{chip.htp}Skel.so",
        ]
        if missing := next((file for file in needed if not file.is_file()), None):
            raise BackendError(f"The QAIRT SDK lacks {missing}, which the {chip.name} needs. Unpack all of it again.")
        return needed + [file for file in [programs / VIEWER] if file.is_file()]


def find_sdk() -> Sdk:
    if not (folder := os.environ.get("QAIRT_SDK_ROOT") or os.environ.get("QNN_SDK_ROOT")):
        raise BackendError(f"adb:// needs qnn-net-run. {GET_IT}")
    root = Path(folder).expanduser().absolute()
    text = read_text(root / "sdk.yaml") if (root / "sdk.yaml").is_file() else ""
    if not (version := re.search(r"^version:\s*[\"']?(\d+\.\d+(?:\.\d+)?)", text, re.MULTILINE)):
        raise BackendError(f"{root} is not a QAIRT SDK: it has no sdk.yaml with a version. {GET_IT}")
    return Sdk(root, version[1])

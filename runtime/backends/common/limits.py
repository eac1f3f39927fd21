"""How long a device may take over one step."""

import os

from sparkport.runtime.errors import SparkportError

LONGER = "If it is only slow, raise SPARKPORT_TIMEOUT (seconds)."
_LONGEST = 1_000_000


def time_limit(default: int = 900) -> int:
    text = os.environ.get("SPARKPORT_TIMEOUT") or str(default)
    if not text.isdecimal() or not 1 <= float(text) <= _LONGEST:
        raise SparkportError(f"SPARKPORT_TIMEOUT is {text!r}. Set it to whole seconds, from 1 to {_LONGEST}.")
    return int(text)

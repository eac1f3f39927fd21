"""Settings of the whole process, which the command line may make and a library may not."""

import ctypes
import os
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    # numpy, scipy and onnxruntime take turns, so the threads of one must not spin while another works.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    # glibc hands large blocks back to the kernel at once, and every new tensor then pays for its pages again.
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)

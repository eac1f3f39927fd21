import os
from pathlib import Path

import pytest

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import check_writable


@pytest.mark.skipif(os.name == "nt", reason="Windows has no devices among its files")
def test_a_device_is_not_replaced_by_a_file():
    with pytest.raises(SparkportError, match="is a device"):
        check_writable(Path("/dev/null"))

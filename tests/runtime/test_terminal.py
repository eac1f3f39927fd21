import pytest

from sparkport.runtime.errors import SparkportError, explained
from sparkport.runtime.terminal import printable


def test_what_a_terminal_would_obey_is_written_out():
    assert printable("a\x1b]0;x\x07\x9b2J\rb\u202e\udcff") == r"a\x1b]0;x\x07\x9b2J\rb\u202e\udcff"
    assert printable("Zoë\t模型 👩\u200d🔬\r\nC:\\x") == "Zoë\t模型 👩\u200d🔬\nC:\\x"


@pytest.mark.parametrize(
    "error", [OSError("8 requested and 0 written"), FileNotFoundError(2, "No usable temporary directory found")]
)
def test_a_full_disk_is_not_blamed_on_rights(error):
    with pytest.raises(SparkportError, match="disk is full") as raised, explained():
        raise error
    assert "rights" not in str(raised.value)

import pytest

from tests.tiny import write_checkpoint


@pytest.fixture(scope="session")
def small_bundle(make, tmp_path_factory, emulator):
    """One layer and the head, with binaries of two graphs each for the 8 Elite."""
    model = write_checkpoint(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)
    sizes = ("--context", 16, "--chunk", 8, "--draft", 0)
    return make("build", "--model", model, *sizes, "--quick", "--calibration-tokens", 128, "--soc", "8elite")

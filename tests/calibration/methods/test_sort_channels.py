"""A model whose norms scale most channels far down, and a few far up."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sparkport.calibration.methods.sort_channels import channel_order
from sparkport.export.weights import CheckpointWeights
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.manifest import Settings
from sparkport.validate.compare.paired import paired
from tests.calibration.methods.test_outliers import ablation
from tests.outliers import plant_uneven_gains
from tests.tiny import write_checkpoint


def order_of(folder):
    return channel_order(CheckpointWeights(open_checkpoint(str(folder)), Settings(layers=(0, 1), head=True)), range(1))


def test_sorting_lowers_the_kl_by_a_third(tmp_path):
    model = plant_uneven_gains(write_checkpoint(tmp_path / "model", "llama", num_hidden_layers=1, hidden_size=256))
    window_kl = ablation(tmp_path, model)
    assert paired(window_kl("sort_channels"), window_kl(None)).worse
    assert np.mean(window_kl(None)) < 2 / 3 * np.mean(window_kl("sort_channels"))


def test_the_largest_gains_come_last(tmp_path):
    model = plant_uneven_gains(write_checkpoint(tmp_path, "llama", num_hidden_layers=1, hidden_size=256))
    assert set(order_of(model)[-64:]) == set(range(0, 256, 4))


@pytest.mark.parametrize("hidden", [64, 96])
def test_a_stream_that_makes_no_groups_keeps_its_order(tmp_path, hidden):
    assert order_of(plant_uneven_gains(write_checkpoint(tmp_path, "llama", hidden_size=hidden))) is None


def test_even_gains_keep_the_one_rotation(tmp_path):
    [file] = write_checkpoint(tmp_path, "llama", hidden_size=256).glob("*.safetensors")
    save_file({name: np.ones_like(values) for name, values in load_file(file).items()}, file)
    assert order_of(tmp_path) is None

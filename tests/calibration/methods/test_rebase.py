import numpy as np
import pytest

from sparkport.calibration.data.samples import SampleHost, TextSamples
from sparkport.calibration.data.spool import Spool
from sparkport.calibration.data.windows import Windows
from sparkport.calibration.methods.rebase import Rebased
from sparkport.calibration.methods.rotate import dense, fold_norm, read_through, residual_basis, rotation
from sparkport.calibration.methods.statistics import advance_plain, plain_stream
from sparkport.calibration.segments import whole
from sparkport.export.ops import Form
from sparkport.export.weights import CheckpointWeights, folded_bases
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.manifest import Settings
from sparkport.runtime.engine import driver
from sparkport.validate.metrics import snr_db
from tests.outliers import plant_uneven_gains
from tests.tiny import write_checkpoint

CHANGES = ("rotate", "smooth", "balance_keys", "mix_product")
SORTED = (*CHANGES, "sort_channels")
SAME_AS = {
    "q_mixed": "q_rope",
    "q_scaled": "q_rope",
    "k_mixed": "k_rope",
    "k_scaled": "k_rope",
    "mlp_mixed": "mlp_product",
}


@pytest.mark.parametrize("size", [1, 7, 24, 64, 576, 2560])
def test_a_rotation_is_orthogonal_and_flat_at_any_size(size):
    matrix = dense(rotation(size), size)
    assert np.abs(matrix.T @ matrix - np.eye(size)).max() < 1e-5
    assert np.abs(matrix).max() <= np.sqrt(2 / size) + 1e-6


@pytest.mark.parametrize("methods", [(change,) for change in CHANGES] + [CHANGES, SORTED], ids="+".join)
@pytest.mark.parametrize(("architecture", "layer"), [("spark", 0), ("spark", 3), ("qwen2", 0), ("qwen3", 0)])
def test_each_change_of_basis_is_exact_in_float_at_every_stage(tmp_path, architecture, layer, methods):
    hidden = 192 if methods == SORTED else 72
    folder = write_checkpoint(tmp_path / "m", architecture, hidden_size=hidden, head_dim=24, intermediate_size=192)
    if methods == SORTED:
        plant_uneven_gains(folder)
    settings = Settings(layers=(0, 4), head=True, methods=("first_token", *methods))
    weights, spool = CheckpointWeights(open_checkpoint(str(folder)), settings), Spool(tmp_path / "spool")
    samples = TextSamples(
        Windows("", 0, [list(range(5, 25)), list(range(50, 70))], [], ()), weights, weights.spec, settings
    )
    samples.start(spool, layer)
    for sample in plain_stream(samples):
        spool["plain", "x", sample] = spool["start", sample]
    plain = weights.layer(layer)
    rebased = Rebased(
        samples.layer_graph(layer, Form.of(settings).joined).stages, dict(plain), folded_bases(weights.spec, layer), {}
    )
    residual = residual_basis(weights, settings.layer_range, methods)
    assert (residual.order is not None) == (methods == SORTED)
    rebased.apply(methods, advance_plain(samples, spool, layer, plain, Form()), residual)

    feeds = driver.feeds(SampleHost(samples, 1, samples.layer_graph(layer, Form()).signature, spool["start", 1]))
    expected = whole(samples.layer_graph(layer, Form()), lambda _: True).run((plain | feeds).__getitem__)
    feeds["x"] = residual.to_graph(feeds["x"])
    for side in "kv":
        feeds[f"{side}_cache_0"] = rebased.bases.get(f"layer{layer}.{side}_cache", Basis()).to_graph(
            feeds[f"{side}_cache_0"]
        )
    found = whole(samples.layer_graph(layer, Form.of(settings).joined), lambda _: True).run(
        (rebased.weights | feeds).__getitem__
    )

    ports = {"hidden": "hidden", "k_new_0": "k_cache", "v_new_0": "v_cache"}
    stages = {name: name.partition(".")[2] for name in found if "/" not in name and "scores" not in name} | ports
    assert any(not np.allclose(found[name], expected.get(name, 0), atol=1e-3) for name in stages), "nothing changed"
    for name, stage in stages.items():
        twin = SAME_AS.get(stage, "k_rope" if stage == "k_centred" else None)
        twin = f"layer{layer}.{twin}" if twin else name
        wanted = folded_bases(weights.spec, layer).get(twin, Basis()).to_checkpoint(expected[twin])
        assert snr_db(wanted, rebased.bases.get(f"layer{layer}.{stage}", Basis()).to_checkpoint(found[name])) > 100, (
            name
        )


def test_the_head_is_exact_even_where_a_gain_is_zero(checkpoint):
    random = np.random.default_rng(0)
    weights = CheckpointWeights(open_checkpoint(str(checkpoint)), Settings(layers=(0, 4), head=True))
    x, gain, head = (random.standard_normal(shape, np.float32) for shape in ((5, 64), 64, (64, 300)))
    gain[3] = 0
    residual = residual_basis(weights, range(4), ["rotate"])
    ones, basis = fold_norm(gain, residual)
    assert snr_db((x * gain) @ head, (residual.to_graph(x) * ones) @ read_through(basis, head)) > 110

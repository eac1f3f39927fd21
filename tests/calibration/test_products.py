"""Products in bfloat16 and int8 against float32. On a CPU without those types, both sides are float32."""

import numpy as np
import pytest

from sparkport import api
from sparkport.calibration import products
from sparkport.calibration.methods.hessian import Hessian
from sparkport.validate.metrics import snr_db
from tests.outliers import plant_outliers
from tests.tiny import write_checkpoint

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.standard_normal((600, 700), np.float32) * np.geomspace(1e-3, 1e3, 700, dtype=np.float32)
OTHERS = RANDOM.standard_normal((600, 520), np.float32)


def test_a_product_with_weights_is_close():
    assert snr_db(OTHERS.T @ ROWS, products.multiplier(ROWS)(OTHERS.T)) > 48


def test_sums_of_products_hold_faint_channels_as_well_as_huge_ones():
    size = np.linalg.norm(ROWS, axis=0)
    gram = products.add_product(products.add_product(None, ROWS), ROWS)
    assert np.abs(np.tril(gram - 2 * ROWS.T @ ROWS) / np.outer(size, size)).max() < 0.01
    assert snr_db(ROWS.T @ OTHERS / size[:, None], products.add_product(None, ROWS, OTHERS) / size[:, None]) > 37


def test_a_hessian_of_dead_and_repeated_channels_can_be_factored():
    rows, hessian = RANDOM.standard_normal((8192, 400), np.float32), Hessian()
    rows[:, :2], rows[:, 2] = 1e4 * rows[:, :1], 0
    for batch in np.split(rows, 32):
        hessian.add(batch)
    assert np.isfinite(hessian.factor).all()


@pytest.mark.slow
def test_a_build_is_as_accurate_with_the_fast_types_as_without(tmp_path, monkeypatch):
    if not products.has_fast_types():
        pytest.skip("This CPU has no bfloat16 products.")
    sizes = {"num_hidden_layers": 2, "hidden_size": 384, "intermediate_size": 512}
    # One build's KL moves by about a tenth with the luck of rounding, so several are pooled.
    models = [plant_outliers(write_checkpoint(tmp_path / f"{seed}", "llama", seed=seed, **sizes)) for seed in range(8)]

    def kl(name):
        flags = {"recipe": "w4a16", "context": 256, "draft": 0, "calibration_tokens": 4096}
        return np.array(
            [api.evaluate(api.build(model=model, out=f"{model}{name}", **flags).bundle).kl for model in models]
        )

    fast = kl("fast")
    for module in ("products", "autograd"):
        monkeypatch.setattr(f"sparkport.calibration.{module}.has_fast_types", lambda: False)
    ratios = fast / kl("plain")
    assert (ratios != 1).all() and ratios.mean() == pytest.approx(1, abs=0.1)

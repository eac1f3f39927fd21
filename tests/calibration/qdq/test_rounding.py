from functools import partial

import numpy as np
import pytest

from sparkport.calibration.methods.first_token import RowWeights
from sparkport.calibration.methods.hessian import Hessian
from sparkport.calibration.qdq.rounding import round_both_ways, round_in_order, round_matrix
from sparkport.validate.metrics import snr_db

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((128, 48), np.float32)
MIXING = RANDOM.standard_normal((128, 128), np.float32) * np.geomspace(1, 0.01, 128, dtype=np.float32)[:, None]
SEEN, UNSEEN = (RANDOM.standard_normal((rows, 128), np.float32) @ MIXING for rows in (4096, 512))


def moments_of(inputs):
    hessian = Hessian()
    for batch in np.split(inputs, 4):
        hessian.add(batch)
    return hessian


def test_eight_bits_round_to_within_half_a_step():
    rounded = round_matrix(WEIGHT, 8)
    assert np.abs(rounded.codes).max() == 127 and (np.abs(rounded.values() - WEIGHT) <= rounded.scale * 0.5001).all()


def test_four_bits_have_the_form_that_the_npu_takes():
    rounded = round_matrix(WEIGHT, 4)
    assert (rounded.codes.min(), rounded.codes.max()) == (-8, 7) and snr_db(WEIGHT, rounded.values()) > 20
    assert rounded.blocks.shape == (4, 48) and rounded.blocks.min() >= 1 and rounded.blocks.max() == 16
    assert 8 * rounded.format.bytes / WEIGHT.size == 4 + 8 / 32 + 32 / 128
    assert round_matrix(WEIGHT[:40], 4).format.bits == 8


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_beats_plain_rounding_on_inputs_that_it_did_not_see(bits):
    plain, fitted = (round_matrix(WEIGHT, bits, feedback) for feedback in (None, moments_of(SEEN).factor))
    assert snr_db(UNSEEN @ WEIGHT, UNSEEN @ fitted.values()) > snr_db(UNSEEN @ WEIGHT, UNSEEN @ plain.values()) + 4


@pytest.mark.parametrize(("bits", "block"), [(4, 32), (4, 64), (8, 32)])
def test_gptq_gains_by_starting_with_the_largest_inputs(bits, block):
    sizes = np.repeat(np.float32([4, 1]), 64)
    seen, unseen, hessian = SEEN * sizes, UNSEEN * sizes, moments_of(SEEN * sizes)
    unsorted = np.linalg.cholesky(seen.T @ seen + 0.05 * np.mean(seen**2) * len(seen) * np.eye(128, dtype=np.float32))
    rounding = partial(round_matrix, bits=bits, factor=hessian.factor, block=block)
    as_given, by_size = round_matrix(WEIGHT, bits, unsorted, block), round_in_order(WEIGHT, rounding, hessian.order)
    assert by_size.format == as_given.format
    assert snr_db(unseen @ WEIGHT, unseen @ by_size.values()) > snr_db(unseen @ WEIGHT, unseen @ as_given.values()) + 1


def test_columns_that_count_little_make_up_for_the_few_that_count_most():
    readers = np.random.default_rng(2).standard_normal((48, 24), np.float32)
    readers[::12] *= 10
    hessian, plainly = readers @ readers.T + np.eye(48, dtype=np.float32), partial(round_matrix, bits=4)
    plain, both_ways = plainly(WEIGHT).values(), round_both_ways(WEIGHT, plainly, hessian).values()
    assert snr_db(WEIGHT @ readers, both_ways @ readers) > snr_db(WEIGHT @ readers, plain @ readers) + 7


def test_the_errors_of_a_huge_row_of_the_stream_do_not_rule_the_fit():
    hessian, weigh, random = Hessian(), RowWeights(), np.random.default_rng(3)
    for inputs in np.split(SEEN, 16):
        stream = inputs @ WEIGHT
        stream[0] *= 1000
        aim = inputs @ WEIGHT + 0.02 * stream * random.standard_normal(stream.shape, np.float32)
        rows = weigh(inputs, stream)
        hessian.add_with_outputs(inputs * rows, aim * rows)
    assert snr_db(UNSEEN @ WEIGHT, UNSEEN @ hessian.fitted(WEIGHT)) > 40


@pytest.mark.parametrize("sizes", [(1, 1), (2, 1)])
@pytest.mark.parametrize(("aim", "step"), [("inputs", 0.8), ("outputs", 0.5)])
def test_fitting_takes_back_its_share_of_a_drift_of_the_inputs(aim, step, sizes):
    seen, unseen = (rows * np.repeat(np.float32(sizes), 64) for rows in (SEEN, UNSEEN))
    drift = np.eye(128, dtype=np.float32) + 0.01 * np.random.default_rng(1).standard_normal((128, 128), np.float32)
    hessian = Hessian()
    if aim == "inputs":
        hessian.add_with_exact(seen @ drift, seen)
    else:
        hessian.add_with_outputs(seen @ drift, seen @ WEIGHT)
    before, after = (snr_db(unseen @ WEIGHT, unseen @ drift @ weight) for weight in (WEIGHT, hessian.fitted(WEIGHT)))
    assert 10 ** ((before - after) / 20) == pytest.approx(1 - step, abs=0.05)


def test_zero_weights_and_dead_inputs_stay_finite():
    rounded = round_matrix(np.zeros((32, 4), np.float32), 4, moments_of(np.zeros((8, 32), np.float32)).factor)
    assert not rounded.values().any() and (rounded.scale > 0).all()

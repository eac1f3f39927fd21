import numpy as np
import pytest

from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.backends.cpu.session import cpu_session, run_session
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.engine.driver import Pass, feeds
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.state.slice_state import SliceState


@pytest.mark.parametrize("name", ["w8_bundle", "w4_bundle"])
@pytest.mark.parametrize("room", [0, 100_000, 1 << 30])
def test_keeping_dequantised_weights_changes_no_bit(request, name, room):
    bundle = Bundle(request.getfixturevalue(name))
    part = bundle.manifest.slices[0]
    x = np.random.default_rng(0).integers(20000, 45000, (1, 5, bundle.spec.hidden), np.uint16)
    graph, inputs = (
        bundle.graph(part, bundle.keys["prefill"]),
        feeds(Pass(SliceState(bundle, part), Step(bundle, bundle.keys["prefill"], 1, 5), x)),
    )
    loaded = CpuBackend(room).load(graph)
    np.testing.assert_equal(loaded.run(inputs), run_session(cpu_session(graph.path), inputs))
    whole = 4 * sum(weight.elements for weight in part.quantised_weights.values())
    assert min(room, whole) / 2 <= sum(matrix.nbytes for matrix in loaded.weights.values()) <= min(room, whole)


def test_the_graphs_of_a_slice_share_their_weights_and_give_the_room_back(w8_bundle):
    bundle = Bundle(w8_bundle)
    part, head = bundle.manifest.slices
    backend = CpuBackend(4 * sum(weight.elements for weight in part.quantised_weights.values()))
    decode, prefill = (backend.load(bundle.graph(part, bundle.keys[role])) for role in ("decode", "prefill"))
    assert len(decode.weights) == len(part.quantised_weights)
    assert set(map(id, decode.weights.values())) == set(map(id, prefill.weights.values()))
    assert not backend.load(bundle.graph(head, bundle.keys["decode"])).weights
    del decode, prefill
    assert backend.load(bundle.graph(head, bundle.keys["decode"])).weights

"""Every way of cutting attention up gives the reference's logits, and the same on the emulator."""

from itertools import pairwise

import numpy as np
import pytest

import sparkport
from sparkport import api
from sparkport.api import choices
from sparkport.export.mixers import attend
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.backends import open_backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.engine.driver import Pass, feeds
from sparkport.runtime.engine.session import Session
from sparkport.runtime.engine.steps import Step, plan_steps
from sparkport.runtime.npu.chips import CHIPS
from sparkport.runtime.state.slice_state import SliceState
from sparkport.validate.metrics import snr_db
from tests.tiny import write_checkpoint

TOKENS = [0, *np.random.default_rng(0).integers(5, 290, 95).tolist()]
SHAPE = {"context": 96, "chunk": 32, "draft": 0}
QUICK = {"quick": True, "calibration_tokens": 512}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The window is longer than the shortest context, so that its cache has to move too."""
    kinds = ["sliding_attention", "full_attention"]
    return write_checkpoint(tmp_path_factory.mktemp("two"), num_hidden_layers=2, layer_types=kinds, sliding_window=30)


@pytest.fixture(scope="module")
def expected(source):
    return Reference(open_checkpoint(source)).logits(TOKENS)


@pytest.fixture(autouse=True)
def _small_thresholds(monkeypatch):
    """Joined at context 24, in blocks at 48, and with a softmax a block at 96."""
    monkeypatch.setattr(choices, "SHORTER_CONTEXTS", (24, 48))
    monkeypatch.setattr(attend, "_JOINED_SLOTS", 24)
    monkeypatch.setattr(attend, "_SOFTMAX_SLOTS", 48)
    for name in ("_NARROW_BLOCKS", "_WIDE_BLOCKS"):
        monkeypatch.setattr(attend, name, {96: 32})


@pytest.mark.parametrize("layout", ["ring", "roll"])
def test_the_logits_do_not_jump_where_the_context_changes(source, expected, tmp_path, layout):
    made = api.build(model=source, recipe="fp32", cache_layout=layout, out=tmp_path / "b", **SHAPE)
    assert [step.key.name for step in plan_steps(Bundle(made.bundle), 10, 40)] == ["prefill_48", "prefill"]
    assert [step.key.name for step in plan_steps(Bundle(made.bundle), 23, 2, prefill=False)] == [
        "decode_24",
        "decode_48",
    ]
    with sparkport.load(made.bundle) as model:
        for prefill in (True, False):
            assert min(map(snr_db, expected, model.logits(TOKENS, prefill))) >= 90


@pytest.mark.parametrize(("kv_bits", "least"), [(16, 27), (8, 24)])
def test_quantised_forms_are_right_and_bisect_sees_them_all(source, expected, tmp_path, kv_bits, least):
    bundle = api.build(model=source, kv_bits=kv_bits, out=tmp_path / "b", **SHAPE, **QUICK).bundle
    with sparkport.load(bundle) as model:
        for prefill in (True, False):
            assert min(map(snr_db, expected, model.logits(TOKENS, prefill))) >= least
    assert api.bisect(bundle).fault is None
    assert (
        len(
            {
                file
                for part in Bundle(bundle).manifest.slices
                for file in part.files
                if "head" in file and "onnx" in file
            }
        )
        == 2
    )


@pytest.mark.parametrize(
    ("soc", "kv_bits"),
    [("8elite", 16), *(pytest.param(chip.key, 8, marks=pytest.mark.slow) for chip in CHIPS)],
)
def test_the_emulator_agrees_on_every_form(source, tmp_path, emulator, soc, kv_bits):
    bundle = api.build(model=source, kv_bits=kv_bits, out=tmp_path / "b", **SHAPE, **QUICK).bundle
    runs = []
    for backend in ("cpu", "qnn"):
        with open_backend(backend, soc) as running:
            session = Session(Bundle(bundle), running.engine(Bundle(bundle)))
            edges = [0, 21, 22, 45, 46, 93, 94]
            runs.append(np.concatenate([session.extend(TOKENS[a:b], "all") for a, b in pairwise(edges)]))
    assert min(map(snr_db, *runs)) >= (40 if kv_bits == 16 else 22)


def test_a_rough_head_has_its_best_candidates_exact(source, tmp_path):
    made = api.build(model=source, recipe="w4a16-fast", out=tmp_path / "b", **SHAPE, **QUICK)
    assert Bundle(made.bundle).manifest.slices[-1].quantised_weights["head.0.weight"].bits == 4
    assert "head.bin" not in made.files, "a tied head is the embedding table"
    api.stages(made.bundle, stage=["layer1.hidden", "logits"], prompt="<|begin|>the rain in there", dump=tmp_path / "d")
    exact = Reference(open_checkpoint(source)).head(np.load(tmp_path / "d/layer1.hidden.npy"))
    with sparkport.load(made.bundle) as model:
        found = model.logits(model.tokenize("<|begin|>the rain in there"))
    best = np.argsort(-exact)[:, :16]
    rough, exact, found = (np.take_along_axis(x, best, 1) for x in (np.load(tmp_path / "d/logits.npy"), exact, found))
    assert snr_db(exact, rough) < 40 and snr_db(exact, found) > 90


@pytest.mark.parametrize(
    ("context", "chunk", "kv_heads"),
    [
        (64, 16, 2),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(1088, 4, 1), (1088, 16, 1), (1024, 256, 2), (4096, 32, 2), (32768, 32, 2)]
        ),
    ],
)
def test_the_emulator_agrees_at_the_real_thresholds(tmp_path, monkeypatch, emulator, context, chunk, kv_heads):
    monkeypatch.undo()
    source = write_checkpoint(tmp_path / "model", "llama", num_hidden_layers=1, num_key_value_heads=kv_heads)
    shape = {"context": context, "chunk": chunk, "draft": 0}
    bundle = Bundle(
        api.build(model=source, out=tmp_path / "b", kv_bits=8 if context != 4096 else 16, **shape, **QUICK).bundle
    )
    part, random = bundle.manifest.slices[0], np.random.default_rng(0)
    entries = random.normal(size=(2, kv_heads, context - chunk, 32)).astype(np.float32)
    state = SliceState(bundle, part).load({"layer0.k_cache": entries[0], "layer0.v_cache": entries[1]})
    with open_backend("cpu") as cpu, open_backend("qnn") as npu:
        for key in (bundle.keys["decode"], bundle.keys["prefill"]):
            x = bundle.to_graph(part, "embedding", bundle.embed(np.resize(TOKENS[1:], key.tokens)))[None]
            inputs = feeds(Pass(state, Step(bundle, key, context - chunk, key.tokens), x))
            runs = (backend.run(bundle.graph(part, key), [inputs])[0]["hidden"] for backend in (cpu, npu))
            assert snr_db(*(bundle.to_checkpoint(part, "layer0.hidden", codes) for codes in runs)) >= 30, key

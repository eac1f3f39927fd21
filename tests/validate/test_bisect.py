import numpy as np
import pytest

from sparkport.calibration.qdq import ranges
from sparkport.runtime.backends.base import Device
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.backends.cpu.session import cpu_session, run_session
from sparkport.runtime.backends.qnn import qnn_installed
from sparkport.runtime.bundle.signature import Geometry
from sparkport.runtime.engine import steps as state
from tests.families import write_model
from tests.tiny import SMOL, needs_shared, write_checkpoint
from tests.validate.faults import copy, edit_graphs, scale_tensor, swap_readers

needs_qnn = pytest.mark.skipif(not qnn_installed(), reason="QNN is not installed")


def stages(result):
    return {row["stage"]: row for layer in result["layers"] for row in layer["stages"]}


@pytest.fixture
def fault(cli):
    def fault(bundle, *flags):
        run = cli("bisect", bundle, "--tokens", 16, "--json", *flags)
        assert run.status == 1, run.err
        assert run.json["first_bad_stage"] == run.json["fault"]["stage"]
        return run.json

    return fault


def test_a_healthy_bundle_has_every_stage_and_no_alarm(cli, short_bundle):
    run = cli("bisect", short_bundle, "--bf16", "--json")
    assert (run.status, run.json["first_bad_stage"], run.json["against"]["backend"]) == (0, None, "reference")
    rows = stages(run.json)
    kinds = "attn_norm q_proj k_proj v_proj q_rope k_rope scores attn_probs attn_out attn_gate o_proj attn_residual"
    kinds += " mlp_norm gate_proj up_proj mlp_act mlp_product down_proj hidden"
    assert {f"layer{i}.{kind}" for i in (0, 1) for kind in kinds.split()} | {"final_norm", "logits"} <= rows.keys()
    # An addition makes little error of its own, and carries that of the 8-bit weights before it.
    assert rows["layer1.hidden"]["own_db"] > 60 > rows["layer1.hidden"]["accumulated_db"] > 25
    assert all(row["clipped"] == 0 and 0.02 < row["range_used"] < 1.01 for row in rows.values())
    assert all(30 < row["bf16_db"] < 70 for stage, row in rows.items() if row.get("bf16_db"))
    assert rows["logits"]["bf16_db"] < rows["layer0.attn_norm"]["bf16_db"]


def test_a_healthy_4_bit_bundle_raises_no_alarm(cli, w4_bundle):
    run = cli("bisect", w4_bundle, "--json")
    assert (run.status, run.json["first_bad_stage"]) == (0, None)
    assert stages(run.json)["layer3.up_proj"]["own_db"] < 30 < stages(run.json)["layer3.scores"]["own_db"]


def test_float_graphs_match_the_reference_also_when_they_roll(cli, build_short):
    run = cli("bisect", build_short("--cache-layout", "roll", "--draft", 4), "--backend", "float", "--json")
    assert (run.status, run.json["backend"]) == (0, "float")
    assert min(row["accumulated_db"] for row in stages(run.json).values()) > 100


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("flags", [("--recipe", "fp16"), ("--quick", "--kv-bits", 8, "--layers", "1:2")])
def test_other_architectures_raise_no_alarm(cli, make, tmp_path, architecture, flags):
    source = write_checkpoint(tmp_path, architecture, num_hidden_layers=2)
    bundle = make("build", "--model", source, "--context", 32, "--chunk", 8, "--draft", 2, *flags)
    assert cli("bisect", bundle).status == 0
    assert cli("bisect", bundle, "--against", "float").status == 0


def test_a_wrong_scale(fault, short_bundle, tmp_path):
    bundle = scale_tensor(copy(short_bundle, tmp_path), "layer1.up_proj.weight.scale", 1.25)
    result = fault(bundle, "--save", tmp_path / "saved")
    assert (result["first_bad_stage"], result["fault"]["layer"]) == ("layer1.up_proj", 1)
    assert "1.25 times" in result["fault"]["advice"]
    assert [stage for stage, row in stages(result).items() if row["own_db"] < row["limit_db"]] == ["layer1.up_proj"]

    inputs, expected, found = (dict(np.load(tmp_path / f"saved/{n}.npz")) for n in ("inputs", "expected", "found"))
    assert list(inputs) == ["layer1.mlp_norm@fed"]
    again = run_session(cpu_session(tmp_path / "saved/graph.onnx"), inputs)["layer1.up_proj"]
    assert np.array_equal(again, found["layer1.up_proj"])
    assert np.allclose(again - 32768.0, 1.25 * (expected["layer1.up_proj"] - 32768.0), atol=500)


def test_swapped_k_and_v_in_the_decode_graph_alone(fault, short_bundle, tmp_path):
    bundle = edit_graphs(copy(short_bundle, tmp_path), swap_readers("k_cache_1", "v_cache_1"), ["decode"])
    result = fault(bundle)
    assert (result["first_bad_stage"], result["fault"]["graph"]) == ("layer1.scores", "decode")
    assert "swapped" in result["fault"]["advice"]


@pytest.mark.parametrize("off_by", [-1, 1])
def test_a_window_off_by_one(fault, short_bundle, monkeypatch, off_by):
    def wrong(geometry, kind, start, tokens, follows, right=state.visible_keys):
        with monkeypatch.context() as patch:
            slots = geometry.slots(kind)
            patch.setattr(Geometry, "slots", lambda *_: slots)
            patch.setattr(Geometry, "span", lambda self, kind: self.spec.window + off_by if kind == "sw" else None)
            return right(geometry, kind, start, tokens)

    monkeypatch.setattr(state, "visible_keys", wrong)
    result = fault(short_bundle, "--narrow")
    assert result["first_bad_stage"] == "layer0.attn_probs" and "window" in result["fault"]["advice"]
    assert [layer["name"] for layer in result["layers"]] == ["layer0"]


def test_one_head_with_huge_scores(cli, fault, make, tmp_path, monkeypatch):
    """As in Granite's first layer. With one range for all heads they are coarse, and the mask is not to blame."""

    def heat(model):
        attention = model.model.layers[0].self_attn
        for matrix in (attention.q_proj, attention.k_proj):
            matrix.weight[: attention.head_dim] *= 30

    source = write_model(tmp_path, "mistral", edit=heat, num_hidden_layers=1)
    shape = "--context", 32, "--chunk", 8, "--draft", 0, "--calibration-tokens", 512
    assert cli("bisect", make("build", "--model", source, *shape)).status == 0
    monkeypatch.setattr(ranges, "_COARSE_SCORES", float("inf"))
    result = fault(make("build", "--model", source, *shape))
    assert result["first_bad_stage"] == "layer0.attn_probs"
    assert "too coarse" in result["fault"]["advice"]


def test_a_wrong_theta(fault, short_bundle, monkeypatch):
    def wrong(rope, *rest, right=state._rotary_codes):
        return right(rope.replace(theta=10000.0), *rest)  # the sliding layers' theta, in the full one too

    monkeypatch.setattr(state, "_rotary_codes", wrong)
    result = fault(short_bundle)
    assert result["first_bad_stage"] == "layer1.q_rope" and "theta" in result["fault"]["advice"]


def test_a_clipped_residual(cli, clipped_bundle):
    run = cli("bisect", clipped_bundle, "--tokens", 16, "--against", "float")
    assert run.status == 1
    assert "First bad stage: layer1.attn_residual" in run.out and "It clips" in run.out and "headroom" in run.out


class Miscompiling(CpuBackend):
    """Stands for a device whose compiler spoils an output, in the graphs that `when` picks."""

    device = Device(backend="ssh", where="hardware")

    def __init__(self, name, when):
        super().__init__()
        self.name, self.when = name, when

    def run(self, graph, batch):
        results = super().run(graph, batch)
        for outputs in (outputs for outputs in results if self.name in outputs and self.when(graph, outputs)):
            outputs[self.name] = outputs[self.name][..., ::-1]
        return results


@pytest.mark.parametrize(
    ("name", "when", "stage", "says"),
    [
        ("layer1.mlp_act", lambda graph, outputs: True, None, None),
        ("hidden", lambda graph, outputs: len(outputs) == 3, "layer0.hidden", "not made outputs"),
        ("hidden", lambda graph, outputs: graph.key, "layer1.hidden", "only as a whole"),
    ],
)
def test_a_finding_needs_the_graph_without_taps(cli, short_bundle, monkeypatch, name, when, stage, says):
    def open_backend(address, soc, **_):
        return CpuBackend() if address == "cpu" else Miscompiling(name, when)

    monkeypatch.setattr("sparkport.runtime.backends.choice.open_backend", open_backend)
    result = cli("bisect", short_bundle, "--backend", "test://device", "--tokens", 8, "--json").json
    assert result["first_bad_stage"] == stage
    assert says in result["fault"]["what"] if stage else name in result["unconfirmed"]


@pytest.fixture(scope="module")
def three_kv_heads(tmp_path_factory):
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 64}
    return write_checkpoint(tmp_path_factory.mktemp("source"), "llama", num_hidden_layers=1, **sizes)


def check_the_8_gen_1(cli, make, source, layers, draft):
    flags = ("--layers", layers, "--no-lm-head", "--quick", "--calibration-tokens", 256, "--kv-bits", 8)
    flags += ("--model", source, "--context", 64, "--chunk", 8, "--draft", draft)
    chip = ("--backend", "qnn", "--soc", "8gen1", "--tokens", 9, "--json")
    wrong = cli("bisect", make("build", *flags, "--without", "pad_rows"), *chip)
    assert (wrong.status, wrong.json["first_bad_stage"]) == (1, f"layer{layers[0]}.scores")
    assert wrong.json["where"] == "emulated" and "pad_rows" in wrong.json["fault"]["advice"]
    right = cli("bisect", make("build", *flags), *chip)
    assert (right.status, right.json["unconfirmed"]) == (0, []) and right.json["slices"][0]["own_db"] > 30


@needs_qnn
@pytest.mark.parametrize("draft", [0, 3])
def test_the_8_gen_1_is_wrong_without_padded_rows_and_right_with_them(cli, make, three_kv_heads, draft):
    check_the_8_gen_1(cli, make, three_kv_heads, "0:1", draft)


@pytest.mark.slow
@needs_qnn
@needs_shared
def test_the_8_gen_1_on_a_smollm2_layer(cli, make):
    check_the_8_gen_1(cli, make, SMOL, "5:6", draft=2)


def test_bad_input(cli, short_bundle, checkpoint, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    assert cli("bisect", short_bundle, "--against", "cpu").refused("two different back ends")
    assert cli("bisect", short_bundle, "--against", "gpu").refused("gpu", "reference")
    assert cli("bisect", short_bundle, "--soc", "pentium").refused("pentium")
    assert cli("bisect", short_bundle, "--prompt", "").refused("no token")
    assert cli("bisect", short_bundle, "--prompt", "word " * 100).refused("context is 48")
    assert cli("bisect", short_bundle, "--save", tmp_path).refused("not empty")
    assert cli("bisect", short_bundle, "--model", checkpoint).refused("hashes differ")

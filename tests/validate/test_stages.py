import json

import numpy as np
import onnx
import pytest

import sparkport
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.validate.stages.hashes import fnv1a64, hash_positions
from tests.validate.faults import copy, scale_tensor

PROMPT = ("--prompt", "the rain in there is not the same as here")


@pytest.fixture(scope="module")
def whole(cli, short_bundle, tmp_path_factory):
    """A folder with the hashes and dumps of every stage."""
    folder = tmp_path_factory.mktemp("whole")
    run = cli("stages", short_bundle, *PROMPT, "--hashes", folder / "hashes.json", "--dump", folder / "dump")
    assert run.status == 0, run.err
    return folder


def hashes(path):
    return json.loads(path.read_text())


def test_fnv_gives_the_published_values():
    assert fnv1a64(np.frombuffer(b"foobar", np.uint8)[None]) == ["85944171f73967e8"]
    assert fnv1a64(np.frombuffer(b"ab", np.uint8)[:, None]) == ["af63dc4c8601ec8c", "af63df4c8601f1a5"]
    assert hash_positions(np.ones((1, 1), ">f8")) == fnv1a64(np.array([[0, 0, 0x80, 0x3F]], np.uint8))


def test_only_what_a_stage_depends_on_is_computed(cli, short_bundle, monkeypatch):
    wanted = ["embedding", *(f"layer0.{kind}" for kind in ("attn_norm", "k_proj", "k_rope"))]
    assert cli("stages", short_bundle, "--stage", "layer0.k_rope", "--plan").out.split() == wanted

    products = []

    def run(self, graph, batch, real=CpuBackend.run):
        products.extend(node.name for node in onnx.load(graph.path).graph.node if node.op_type == "MatMul")
        return real(self, graph, batch)

    monkeypatch.setattr(CpuBackend, "run", run)
    result = cli("stages", short_bundle, "--stage", "layer0.k_rope", "--tokens", 9, "--json").json
    assert (result["shapes"], set(products)) == ({"layer0.k_rope": [9, 2, 32]}, {"layer0.k_proj"})


def test_layer_by_layer_gives_the_runtimes_own_logits(short_bundle, whole):
    manifest = hashes(whole / "hashes.json")
    with sparkport.load(short_bundle) as model:
        logits = model.logits(manifest["tokens"])[manifest["first_position"] :]
    assert hash_positions(logits) == manifest["stages"]["logits"]
    for stage, expected in manifest["stages"].items():
        assert hash_positions(np.load(whole / f"dump/{stage}.npy")) == expected


def test_slice_by_slice_gives_the_hashes_of_the_whole(cli, short_bundle, whole, tmp_path):
    first = ("--layers", "0:1", "--dump", tmp_path / "dump", "--format", "f32", "--hashes", tmp_path / "a.json")
    second = ("--layers", "1:2", "--input", tmp_path / "dump/layer0.hidden.f32", "--hashes", tmp_path / "b.json")
    assert [cli("stages", short_bundle, *PROMPT, *flags).status for flags in (first, second)] == [0, 0]
    a, b = (hashes(tmp_path / name)["stages"] for name in ("a.json", "b.json"))
    assert a | b == hashes(whole / "hashes.json")["stages"] and a.keys() & b.keys() == {"layer0.hidden"}
    assert cli("diff-hashes", tmp_path / "b.json", whole / "hashes.json").status == 0


def test_a_partial_plan_gives_the_same_values(cli, short_bundle, whole, tmp_path):
    assert cli("stages", short_bundle, *PROMPT, "--stage", "scores", "--hashes", tmp_path / "h.json").status == 0
    expected = hashes(whole / "hashes.json")["stages"]
    assert hashes(tmp_path / "h.json")["stages"] == {s: expected[s] for s in ("layer0.scores", "layer1.scores")}


def test_the_first_difference_is_found(cli, short_bundle, whole, tmp_path):
    bundle = scale_tensor(copy(short_bundle, tmp_path), "layer1.o_proj.weight.scale", 1.01)
    cli("stages", bundle, *PROMPT, "--hashes", tmp_path / "changed.json")
    run = cli("diff-hashes", whole / "hashes.json", tmp_path / "changed.json")
    assert run.status == 1 and "layer1.o_proj at position 0" in run.out

    x = np.load(whole / "dump/layer0.hidden.npy")
    x[6] *= 1.1
    np.save(tmp_path / "x.npy", x)
    flags = ("--layers", "1:2", "--input", tmp_path / "x.npy", "--hashes", tmp_path / "row.json")
    cli("stages", short_bundle, *PROMPT, "--stage", "o_proj", *flags)
    found = cli("diff-hashes", whole / "hashes.json", tmp_path / "row.json", "--json").json["first_difference"]
    assert (found["stage"], found["position"]) == ("layer1.o_proj", 6)


def test_dumps_are_in_the_checkpoints_basis_and_bf16_rounds(cli, short_bundle, whole, tmp_path):
    for rung in ("reference", "bf16"):
        assert cli("stages", short_bundle, *PROMPT, "--backend", rung, "--dump", tmp_path / rung).status == 0
    for stage in ("layer1.hidden", "layer1.v_cache", "layer0.scores"):
        exact, rounded = (np.load(tmp_path / rung / f"{stage}.npy") for rung in ("reference", "bf16"))
        ours = np.load(whole / f"dump/{stage}.npy")
        assert 0 < np.linalg.norm(ours - exact) < 0.05 * np.linalg.norm(exact)
        assert not (rounded.view(np.uint32) & 0xFFFF).any() and (exact.view(np.uint32) & 0xFFFF).any()


def test_bad_input(cli, short_bundle, whole, tmp_path):
    np.save(tmp_path / "narrow.npy", np.zeros((5, 3), np.float32))
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    (tmp_path / "empty.f32").touch()
    assert cli("stages", short_bundle, "--stage", "nothing", "--layers", "0:1").refused("nothing", "--plan")
    assert cli("stages", short_bundle, "--dump", whole).refused("not empty")
    for name, says in {"narrow.npy": "[48, 64]", "pickled.npy": "npy", "empty.f32": "npy", "gone": "gone"}.items():
        run = cli("stages", short_bundle, "--layers", "0:1", "--input", tmp_path / name, "--dump", tmp_path / "out")
        assert run.refused(says) and not (tmp_path / "out").exists()
    manifest = hashes(whole / "hashes.json")
    for change, says in (({"tokens": [1]}, "tokens"), ({"format_version": 2}, "Upgrade"), ({"stages": {}}, "common")):
        (tmp_path / "other.json").write_text(json.dumps(manifest | change))
        assert cli("diff-hashes", whole / "hashes.json", tmp_path / "other.json").refused(says)

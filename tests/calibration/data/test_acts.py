import io
import zipfile

import numpy as np
import pytest

from tests.bundles import contents, manifest, ports
from tests.tiny import SHARED, needs_shared

KEYS = {"x", "cos_sw", "sin_sw", "mask_sw", "k_cache_0", "v_cache_0", "hidden_out"}


@pytest.fixture(scope="module")
def capture(cli, checkpoint, tmp_path_factory):
    def capture(layers, *flags):
        out = tmp_path_factory.mktemp("acts") / "acts.npz"
        run = cli("capture", "--model", checkpoint, "--layers", layers, "--context", 20, "--out", out, *flags)
        assert run.status == 0 and "largest magnitude" in run.out, run.err
        return dict(np.load(out))

    return capture


@pytest.fixture(scope="module")
def acts(capture):
    return capture("1:2")


@pytest.fixture(scope="module")
def floats(make, checkpoint):
    return make("export", "--model", checkpoint, "--layers", "1:2", "--context", 20)


@pytest.fixture
def calibrate(cli, floats, tmp_path):
    def calibrate(*files, out="out", save=np.savez, bundle=floats, flags=()):
        paths = [tmp_path / f"{i}.npz" for i in range(len(files))]
        for path, arrays in zip(paths, files, strict=True):
            path.write_bytes(arrays) if isinstance(arrays, bytes) else save(path, **arrays)
        return cli("calibrate", bundle, "--acts", *paths, "--out", tmp_path / out, *flags)

    return calibrate


def test_one_layer_has_the_form_that_people_hold(acts, capture):
    full = capture("full", "--samples", 4)
    assert acts.keys() == full.keys() == KEYS and {array.dtype.name for array in acts.values()} == {"float32"}
    assert full["x"].shape == (4, 1, 1, 64) and full["k_cache_0"].shape == (4, 1, 2, 20, 32)
    assert (acts["mask_sw"][:3] == 0).sum(-1).ravel().tolist() == [4, 8, 8]


@pytest.mark.parametrize(("captured", "exported"), [("ring", "ring"), ("roll", "ring"), ("ring", "roll")])
@pytest.mark.parametrize(("kv_bits", "cache", "floor"), [(16, "int16", 30), (8, "uint8", 25)])
def test_a_capture_calibrates_its_slice(
    cli, make, checkpoint, capture, calibrate, tmp_path, captured, exported, kv_bits, cache, floor
):
    bundle = make("export", "--model", checkpoint, "--layers", "2:4", "--context", 20, "--cache-layout", exported)
    run = calibrate(capture("2:4", "--cache-layout", captured), bundle=bundle, flags=("--kv-bits", kv_bits))
    assert "held-out SNR" in run.out and "plain rounding" in run.out and "Left out first_token" in run.out
    types = {name: dtype for name, (dtype, _) in ports(tmp_path / "out" / "layers_2_4_decode.onnx").items()}
    assert types == {
        name: cache if name[:2] in ("k_", "v_") else "uint16" for name in ports(bundle / "layers_2_4_decode.onnx")
    }
    assert cli("verify", tmp_path / "out", "--out", tmp_path / "p", "--json").json["logits_snr_db"] >= floor


def test_masked_slots_never_affect_a_range(acts, calibrate, tmp_path):
    masked = (acts["mask_sw"][..., :-1] < 0).swapaxes(-1, -2)
    assert masked.any()
    dirty = acts | {name: np.where(masked, 1e4, acts[name]) for name in ("k_cache_0", "v_cache_0")}
    dirty["mask_sw"] = np.where(acts["mask_sw"] < 0, -np.inf, 0)
    for out, arrays in (("clean", acts), ("dirty", dirty)):
        assert calibrate(arrays, out=out, flags=("--kv-bits", 8)).status == 0
    assert contents(tmp_path / "clean") == contents(tmp_path / "dirty")


def test_other_ways_of_saving_give_the_same_bundle(acts, calibrate, tmp_path):
    halves = [{name: array[part] for name, array in acts.items()} for part in (slice(14), 14)]
    forms = {
        "compressed": ([acts], np.savez_compressed),
        "double": ([{name: array.astype(">f8") for name, array in acts.items()}], np.savez),
        "fortran": ([{name: np.asfortranarray(array) for name, array in acts.items()}], np.savez),
        "extra": ([acts | {"note": np.array([{"never": "unpickled"}])}], np.savez),
        "two files, one unstacked": (halves, np.savez),
    }
    calibrate(acts)
    for name, (files, save) in forms.items():
        assert calibrate(*files, out=name, save=save).status == 0
        assert manifest(tmp_path / name)["files"] == manifest(tmp_path / "out")["files"], name


def test_one_half_precision_sample_is_enough_but_has_none_to_spare(acts, calibrate):
    sample = {name: array[0].clip(-6e4).astype(np.float16) for name, array in acts.items()}
    assert "too few samples" in calibrate(sample).out


def lying_header(acts):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in acts.items():
            with archive.open(f"{name}.npy", "w") as member:
                header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, *array.shape[1:])}
                np.lib.format.write_array_header_1_0(member, header)
    return file.getvalue()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda a, capture: capture("2:3"), "does not give its hidden_out"),
        (lambda a, capture: capture("1:3"), "more layers"),
        (lambda a, capture: capture("full"), "has shape"),
        (lambda a, _: {name: a[name] for name in KEYS - {"v_cache_0"}}, "no array v_cache_0"),
        (lambda a, _: a | {"x": a["x"][:3]}, "3 or 15 samples"),
        (lambda a, _: a | {"x": np.where(np.arange(15)[:, None, None, None] == 9, np.nan, a["x"])}, "NaN"),
        (lambda a, _: a | {"x": a["x"].astype(object)}, "not numbers"),
        (lambda a, _: a | {"format_version": np.array(2)}, "Upgrade"),
        (lambda a, _: b"PK\x03\x04 cut short", "not a whole npz"),
        (lambda a, _: lying_header(a), "over the limit"),
    ],
)
def test_a_bad_file_is_refused_and_leaves_nothing(acts, capture, calibrate, tmp_path, spoil, words):
    assert calibrate(spoil(acts, capture)).refused(words, "0.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["0.npz"]


@needs_shared
@pytest.mark.parametrize("layer", ["sliding", "full"])
def test_the_files_that_people_hold_calibrate_and_hold_on_other_text(cli, make, layer, tmp_path):
    from sparkport.runtime.backends.cpu.backend import CpuBackend
    from sparkport.runtime.bundle.bundle import Bundle
    from sparkport.validate.metrics import snr_db

    flags = "--model", SHARED / "models/spark-tiny", "--layers", layer, "--context", 64
    held = SHARED / f"models/spark-tiny-expected/real_acts_{layer}.npz"
    bundle = Bundle(make("calibrate", make("export", *flags), "--acts", held))
    assert cli("capture", *flags, "--out", tmp_path / "other.npz").status == 0
    [part], other, results = bundle.manifest.slices, np.load(tmp_path / "other.npz"), []
    graph = part.graphs["decode"]
    for sample in range(15):
        feeds = {
            n: bundle.to_graph(part, p.stage, other[n.replace("_full", "_sw")][sample]) for n, p in graph.inputs.items()
        }
        [outputs] = CpuBackend().run(bundle.graph(part, bundle.keys["decode"]), [feeds])
        results.append(
            snr_db(
                other["hidden_out"][sample],
                bundle.to_checkpoint(part, graph.outputs["hidden"].stage, outputs["hidden"]),
            )
        )
    print(f"{layer}: {min(results):.1f} to {max(results):.1f} dB")
    assert min(results) >= 35

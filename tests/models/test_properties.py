"""Whatever a file holds, a reader gives finite weights of the right shape or a SparkportError."""

import json
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkport.models.formats.gguf.header import read_header
from sparkport.models.formats.packed import unpack
from sparkport.models.source import open_checkpoint
from sparkport.runtime.errors import SparkportError
from tests.models.editing import LLAMA3, read_all
from tests.models.writers import write_compressed, write_gguf, write_mlx
from tests.tiny import write_checkpoint

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
FORMS = ["spark", "qwen2", "gguf", "mlx", "compressed"]
JSON = st.recursive(
    st.sampled_from([None, True, False, -1, 0, 1, 2, 3, 32, 1 << 40, 0.5, 1e308, float("nan"), "", "x", "default"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "content"]), inner),
    max_leaves=3,
)


@pytest.fixture(scope="module", params=FORMS)
def model(request, tmp_path_factory):
    form, root = request.param, tmp_path_factory.mktemp(request.param)
    architecture = {"qwen2": "qwen2", "gguf": "llama"}.get(form, "spark")
    keys = {"rope_scaling": LLAMA3} if form == "qwen2" else {}
    source = write_checkpoint(root / "source", architecture, num_hidden_layers=1, shards=1 + (form == "spark"), **keys)
    if form == "gguf":
        return write_gguf(source, root / "model.gguf", "Q8_0")
    if form == "mlx":
        pytest.importorskip("mlx_lm")
        write_mlx(source, root / "model")
    elif form == "compressed":
        weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
        write_compressed(source, root / "model", [(["Linear"], weights, "pack-quantized")])
    return root / "model" if form in ("mlx", "compressed") else source


@contextmanager
def replaced(path, content):
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(original)


def assert_read_or_refused(model):
    with suppress(SparkportError):
        checkpoint = open_checkpoint(model)
        for name, values in read_all(checkpoint).items():
            place = checkpoint.places[name]
            assert values.shape == (len(place.rows), *place.shape[1:])
            assert np.isfinite(values).all()
        assert checkpoint.first_token is None or checkpoint.first_token >= 0


def weight_file(model):
    return model if model.is_file() else min(model.glob("*.safetensors"))


@seeded
@given(data=st.data())
def test_any_range_of_rows_is_that_part_of_the_whole(model, data):
    checkpoint = open_checkpoint(model)
    name = data.draw(st.sampled_from(sorted(checkpoint.places)))
    whole = checkpoint.weight(name)
    rows = slice(*sorted(data.draw(st.tuples(*[st.integers(0, len(whole) + 2)] * 2))))
    np.testing.assert_array_equal(checkpoint.weight(name, rows), whole[rows], strict=True)


@seeded
@given(data=st.data())
def test_a_changed_header_byte(model, data):
    content = bytearray(weight_file(model).read_bytes())
    header = content.rindex(b".weight") + 80
    place = data.draw(st.integers(0, 600) | st.integers(max(0, header - 800), header) | st.integers(0, header))
    content[place] = data.draw(st.integers(0, 255) | st.sampled_from(b"0123456789"))
    with replaced(weight_file(model), content):
        assert_read_or_refused(model)


@seeded
@given(data=st.data())
def test_any_truncation_is_refused(model, data):
    content = weight_file(model).read_bytes()
    kept = data.draw(st.integers(0, len(content) - 33))  # GGUF may end in up to 31 bytes of padding
    with replaced(weight_file(model), content[:kept]), pytest.raises(SparkportError, match="truncated"):
        read_all(open_checkpoint(model))


def slots(content):
    for key in content if isinstance(content, dict) else range(len(content)):
        yield content, key
        if isinstance(content[key], dict | list):
            yield from slots(content[key])


@settings(seeded, max_examples=120)
@given(data=st.data())
@pytest.mark.parametrize("model", [form for form in FORMS if form != "gguf"], indirect=True)
def test_any_value_anywhere_in_a_json_file(model, data):
    others = sorted(path for path in model.glob("*.json") if path.name != "tokenizer.json")
    path = data.draw(st.just(model / "config.json") | st.sampled_from(others))
    root = [json.loads(path.read_text())]
    every = list(slots(root))
    owner, key = every[data.draw(st.integers(0, len(every) - 1))]
    owner[key] = data.draw(JSON)
    with replaced(path, json.dumps(root[0]).encode()):
        assert_read_or_refused(model)


@seeded
@given(data=st.data())
@pytest.mark.parametrize("architecture", ["spark", "llama"])
def test_any_value_in_gguf_metadata(tmp_path_factory, architecture, data):
    folder = tmp_path_factory.getbasetemp() / f"metadata-{architecture}"
    if not folder.exists():
        write_gguf(write_checkpoint(folder, architecture, num_hidden_layers=1), folder / "clean.gguf")
    key = data.draw(
        st.sampled_from(sorted(read_header(folder / "clean.gguf").metadata.keys() - {"general.architecture"}))
    )
    scalars = st.sampled_from([True, -1, 0, 1, 3, 1 << 30, 0.5, float("nan"), "x", "a b"])
    value = data.draw(st.none() | scalars | scalars.map(lambda item: [item]))
    assert_read_or_refused(write_gguf(folder, folder / "changed.gguf", metadata={key: value}))


@seeded
@given(bits=st.integers(2, 8), data=st.data())
def test_unpack_inverts_packing_lowest_bits_first(bits, data):
    codes = data.draw(st.lists(st.integers(0, (1 << bits) - 1), min_size=1, max_size=70))
    number = sum(code << (bits * i) for i, code in enumerate(codes))
    words = np.frombuffer(number.to_bytes(-(-len(codes) * bits // 32) * 4, "little"), np.uint32)
    assert unpack(words[None], bits, len(codes)).tolist() == [codes]

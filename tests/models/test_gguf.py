import struct

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from sparkport.models.formats.gguf.tokenizer import read_tokenizer
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.errors import SparkportError
from tests.models.editing import IDS, LLAMA3, read_all, snr
from tests.models.writers import in_genai, write_gguf
from tests.tiny import write_checkpoint

CHAT = [{"role": "user", "content": "It's 1947 in the  café, 你好!\n\n<think>"}]


@pytest.mark.parametrize(
    ("architecture", "kind", "keys"),
    [
        ("spark", "BF16", {}),
        ("spark", "F32", {"tie_word_embeddings": False}),
        ("llama", "F16", {"dtype": "float16"}),
        ("qwen2", "F32", {}),
        ("qwen3", "BF16", {}),
    ],
)
def test_a_gguf_file_is_the_same_model_as_its_folder(tmp_path, capsys, architecture, kind, keys):
    folder = open_checkpoint(write_checkpoint(tmp_path, architecture, **keys))
    file = open_checkpoint(write_gguf(tmp_path, tmp_path / "tiny.gguf", kind))
    assert (file.spec, file.name, file.quantised) == (folder.spec, "tiny", None)
    np.testing.assert_equal(read_all(file), read_all(folder))
    rows = ("layer1.k_proj.weight", slice(7, 41))
    np.testing.assert_array_equal(file.weight(*rows), folder.weight(*rows))
    np.testing.assert_array_equal(Reference(file).logits(IDS), Reference(folder).logits(IDS))
    shared = {"template", "bos", "eos", "stop"}
    assert file.tokenizer().chat.model_dump(include=shared) == folder.tokenizer().chat.model_dump(include=shared)
    ids = file.tokenizer().encode_chat(CHAT)
    assert ids == folder.tokenizer().encode_chat(CHAT)
    assert file.tokenizer().decode(ids) == folder.tokenizer().decode(ids)
    assert "quantised" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_1", "Q4_0"])
def test_quantised_tensors_are_decoded_and_announced(tmp_path, capsys, kind):
    original = read_all(open_checkpoint(write_checkpoint(tmp_path, "llama")))
    decoded = read_all(open_checkpoint(write_gguf(tmp_path, tmp_path / "tiny.gguf", kind)))
    stored = gguf.GGMLQuantizationType[kind]
    for name in ("layer0.q_proj.weight", "layer3.down_proj.weight", "head.weight"):
        np.testing.assert_array_equal(decoded[name], gguf.dequantize(gguf.quantize(original[name], stored), stored))
    notice = capsys.readouterr().err
    assert all(part in notice for part in (f"already quantised (GGUF {kind})", "decoded weights", "Rounding twice"))


def test_a_split_file_opens_from_any_part_and_misses_none(tmp_path):
    folder = open_checkpoint(write_checkpoint(tmp_path))
    write_gguf(tmp_path, tmp_path / "tiny.gguf", split_max_tensors=12)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    np.testing.assert_equal(read_all(open_checkpoint(second)), read_all(folder))
    third.unlink()
    with pytest.raises(SparkportError, match=f"{third.name} is missing"):
        open_checkpoint(first)
    with pytest.raises(SparkportError, match="part of a split model"):
        open_checkpoint(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(("context", "high"), [(64, 4.0), (8192, 4.0), (100, 1.2), (100, 2.0)])
def test_llama3_scaling_is_recovered_from_its_divisors(tmp_path, context, high):
    def frequencies(scaling):
        config = LlamaConfig(head_dim=32, rope_parameters={"rope_theta": 1e4, **scaling}, max_position_embeddings=10**5)
        return LlamaRotaryEmbedding(config).inv_freq.numpy()

    scaling = LLAMA3 | {"original_max_position_embeddings": context, "high_freq_factor": high}
    folder = open_checkpoint(write_checkpoint(tmp_path, "llama", rope_scaling=scaling))
    divisors = {"rope_freqs.weight": frequencies({"rope_type": "default"}) / frequencies(scaling)}
    file = open_checkpoint(write_gguf(tmp_path, tmp_path / "tiny.gguf", extra=divisors))
    np.testing.assert_allclose(frequencies(file.config["rope_parameters"]), frequencies(scaling), rtol=2e-5)
    assert snr(Reference(folder).logits(IDS), Reference(file).logits(IDS)) > 90


def test_qwens_nominal_bos_is_not_one_and_llamas_is_added(tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    qwen, llama = (
        open_checkpoint(write_gguf(tmp_path, tmp_path / f"{pre}.gguf", metadata={"tokenizer.ggml.pre": pre}))
        for pre in ("qwen2", "llama-bpe")
    )
    assert qwen.tokenizer().chat.bos is None
    assert llama.tokenizer().encode("the", special=True) == [0, *qwen.tokenizer().encode("the", special=True)]


def test_sparks_pre_tokenizer_splits_digits_han_and_line_ends(tmp_path):
    path = write_gguf(write_checkpoint(tmp_path), tmp_path / "tiny.gguf", metadata={"tokenizer.ggml.pre": "spark2_5"})
    splitter = Tokenizer.from_str(open_checkpoint(path).tokenizer().tokenizer_json).pre_tokenizer
    text = "os.path 1947你好, it\n"
    pieces = [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)]
    assert pieces == ["os", ".path", " ", "1", "9", "4", "7", "你好", ",", " it", "\n"]


def test_a_sentencepiece_tokenizer_merges_by_score_and_falls_back_on_bytes(tmp_path):
    tokens = ["<unk>", "<s>", "<0x21>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 6] + [1] * 7, "bos_token_id": 1, "merges": None}
    keys["scores"] = [0.0] * 7 + [-3.0, -1.0, -2.0]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = write_gguf(write_checkpoint(tmp_path, "llama"), tmp_path / "tiny.gguf", metadata=metadata)
    tokenizer = open_checkpoint(path).tokenizer()
    ids = tokenizer.encode("abc!", special=True)
    assert [tokens[i] for i in ids] == ["<s>", "▁a", "bc", "<0x21>"]
    assert tokenizer.decode(ids) == "abc!"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "rope.scaling.type"),
        ({"metadata": {"llama.expert_count": 8}}, "expert_count"),
        ({"metadata": {"llama.logit_scale": 0.5}}, "logit_scale"),
        ({"metadata": {"llama.rope.dimension_count": 16}}, "partial rotary"),
        ({"metadata": {"llama.block_count": 10**6}}, "block_count"),
        ({"metadata": {"llama.block_count": 5}}, "lacks the tensor"),
        ({"metadata": {"general.type": "adapter"}}, "LoRA adapter"),
        ({"metadata": {"tokenizer.ggml.pre": "bloom"}}, "bloom.*cannot rebuild"),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "tokenizer.*damaged"),
        ({"extra": {"blk.0.ffn_gate_inp.weight": np.ones(4, np.float32)}}, "ffn_gate_inp"),
        ({"extra": {"blk.0.attn_q.bias": np.ones(128, np.float32)}}, "q_proj.bias"),
        ({"extra": {"rope_freqs.weight": np.tile(np.float32([1, 3]), 8)}}, "other than Llama 3's"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, options, cause):
    path = write_gguf(write_checkpoint(tmp_path, "llama"), tmp_path / "tiny.gguf", **options)
    with pytest.raises(SparkportError, match=cause):
        checkpoint = open_checkpoint(path)
        checkpoint.require(checkpoint.places)
        checkpoint.tokenizer()


ONE_KEY = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-40], "truncated"),
        (lambda data: data[:500], "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"PK" + data[2:], "not a GGUF file"),
        (lambda data: data.replace(b"llama", b"gemma"), "'gemma' is not supported"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 50) + data[16:], "tensors, over the limit"),
        (lambda data: ONE_KEY + struct.pack("<IIQ", 9, 8, 1 << 40), "items in an array, over the limit"),
        (lambda data: ONE_KEY + struct.pack("<IQ", 8, 1 << 40), "limit of 256 MiB"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, cause):
    path = write_gguf(write_checkpoint(tmp_path, "llama"), tmp_path / "tiny.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SparkportError, match=cause):
        open_checkpoint(path)


def sentencepiece(tags, kind=3, name="", **keys):
    tokens = ["<unk>", "<|endoftext|>", *tags, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    types = [2, 3, *[kind] * len(tags), *[6] * 256, 1, 1, 1]
    keys = {"model": "llama", "tokens": tokens, "token_type": types, "scores": [0.0] * len(tokens)} | keys
    keys = {"eos_token_id": 1, "add_bos_token": False} | keys
    tokenizer = read_tokenizer({f"tokenizer.ggml.{k}": v for k, v in keys.items()} | {"general.name": name}, "m.gguf")
    return tokenizer, lambda ids: [tokens[token] for token in ids]


def test_genai_adds_no_space_where_the_file_has_none(tmp_path):
    tokenizer, spelt = sentencepiece(["<end_of_turn>"], add_space_prefix=False)
    assert spelt(in_genai(tokenizer, tmp_path)("a<end_of_turn>a")) == ["a", "<end_of_turn>", "a"]


@pytest.mark.parametrize(("name", "space"), [("Phi-3-mini", []), ("another", ["▁", "<0x0A>"])])
def test_a_turn_ends_at_phi3s_tag_which_swallows_white_space(name, space):
    tokenizer, spelt = sentencepiece(["<|end|>"], name=name)
    assert spelt(tokenizer.chat.stop) == ["<|endoftext|>", "<|end|>"]
    assert spelt(tokenizer.encode("<|end|>\n<|end|>")) == ["<|end|>", *space, "<|end|>"]


def test_a_templates_tag_is_one_token_or_is_warned_of(capsys):
    tokenizer, spelt = sentencepiece(["<start_of_turn>"], kind=1, chat_template="<start_of_turn>{{ x[0] }}<|lost|>")
    assert spelt(tokenizer.encode("<start_of_turn>")) == ["<start_of_turn>"]
    assert "writes <|lost|>, which its vocabulary has no token for" in " ".join(capsys.readouterr().err.split())
    sentencepiece([])
    assert "has no chat template" in capsys.readouterr().err


@pytest.mark.parametrize(("layers", "factor"), [(26, None), (34, 8.0)])
def test_ollamas_gemma3_has_the_published_models_settings(tmp_path, layers, factor):
    """The 1B has 26 layers and no scaling, and the 4B has 34."""
    writer = gguf.GGUFWriter(tmp_path / "blob", "gemma3")
    keys = {"block_count": layers, "embedding_length": 64, "feed_forward_length": 128, "attention.head_count": 4}
    keys |= {"attention.sliding_window": 8, "rope.local.freq_base": 2e4, "final_logit_softcapping": 30.0}
    for key, value in (keys | {"vision.block_count": 1, "mm.tokens_per_image": 256}).items():
        writer.add_key_value(f"gemma3.{key}", value, gguf.GGUFValueType.get_type(value))
    for name in ("token_embd.weight", "v.patch_embedding.weight", "mm.mm_input_projection.weight"):
        writer.add_tensor(name, np.ones((300, 64), np.float32))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    spec = open_checkpoint(tmp_path / "blob").spec
    assert (spec.eps, spec.logit_cap, spec.rope["sw"].theta, spec.rope["full"].theta) == (1e-6, None, 2e4, 1e6)
    assert getattr(spec.rope["full"].scaling, "factor", None) == factor

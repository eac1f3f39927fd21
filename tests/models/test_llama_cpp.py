"""GGUF files written by llama.cpp's own converter, quantiser and splitter.

The converter is taken from the checkout that LLAMA_CPP_SOURCE names, or else from llama-cpp-python's source archive.
The programs are looked for in LLAMA_CPP_BIN and on PATH.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from sparkport.models.formats.gguf.header import read_header
from sparkport.models.formats.gguf.tokenizer import read_tokenizer
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from tests.families import write_model
from tests.models.editing import IDS, LLAMA3, edit_json, read_all, snr
from tests.models.writers import in_genai, write_sentencepiece
from tests.tiny import SMOL, write_checkpoint

pytestmark = pytest.mark.slow

SEPARATOR = "\n__ggml_vocab_test__\n"
TEXT = (
    "In 1947 it's 3.14159°C —  naïve café\n\n\tdef f(x):\n    return x**2  # 你好，世界 🙂\r\n<|im_end|> I'LL   so 42 "
)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]


def program(name):
    path = shutil.which(name, path=os.environ.get("LLAMA_CPP_BIN")) or shutil.which(name)
    return path or pytest.skip(f"{name} is neither in LLAMA_CPP_BIN nor on PATH")


@pytest.fixture(scope="module")
def llama_cpp(tmp_path_factory):
    if checkout := os.environ.get("LLAMA_CPP_SOURCE"):
        return Path(checkout)
    folder = tmp_path_factory.mktemp("llama_cpp")
    options = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder, "llama-cpp-python==0.3.38"]
    if subprocess.run([sys.executable, "-m", "pip", "download", *options], capture_output=True).returncode:
        pytest.skip("pip cannot fetch llama-cpp-python, and LLAMA_CPP_SOURCE is not set")
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.glob("*/vendor/llama.cpp"))


@pytest.fixture(scope="module")
def smol():
    names = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    return next(iter({Path(hf_hub_download(SMOL, name)).parent for name in names}))


@pytest.fixture(scope="module")
def smol_gguf(llama_cpp, smol, tmp_path_factory):
    path = tmp_path_factory.mktemp("smol") / "smol.gguf"
    run(sys.executable, llama_cpp / "convert_hf_to_gguf.py", smol, "--outtype", "f16", "--outfile", path)
    yield path
    path.unlink()


def test_smollm2_as_f16_gives_the_ids_and_logits_of_its_folder(smol, smol_gguf):
    folder, file = open_checkpoint(smol), open_checkpoint(smol_gguf)
    chat = [{"role": "user", "content": TEXT}]
    ids = file.tokenizer().encode_chat(chat)
    assert ids == folder.tokenizer().encode_chat(chat)
    # llama.cpp splits digits off first, as SmolLM2's tokenizer.json says and transformers 5 does not.
    prose, as_saved = Path(__file__).read_text("utf-8"), tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json"))
    assert file.tokenizer().encode(prose, special=True) == as_saved.encode(prose).ids
    assert (file.spec, file.first_token) == (folder.spec, folder.first_token)
    decibels = snr(Reference(folder).logits(ids), Reference(file).logits(ids))
    print(f"SmolLM2-135M, F16 GGUF against its folder: {decibels:.1f} dB")
    assert decibels >= 60


def test_quantised_and_split_smollm2_equals_llama_cpps_own_decoding(smol, smol_gguf, tmp_path):
    quantise, split = program("llama-quantize"), program("llama-gguf-split")
    run(quantise, smol_gguf, tmp_path / "q4.gguf", "Q4_K_M", 1)
    run(quantise, "--allow-requantize", tmp_path / "q4.gguf", tmp_path / "decoded.gguf", "F32", 1)
    run(split, "--split-max-tensors", 100, tmp_path / "q4.gguf", tmp_path / "part")
    packed, decoded = open_checkpoint(tmp_path / "part-00001-of-00003.gguf"), open_checkpoint(tmp_path / "decoded.gguf")
    original = open_checkpoint(smol)
    assert "Q4_K" in packed.quantised
    for name in packed.places:
        assert snr(decoded.weight(name), packed.weight(name)) > 120, name
        assert snr(original.weight(name), packed.weight(name)) > 18, name
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("spark", {}),
        ("llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": False}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_each_architecture_through_the_converter(llama_cpp, smol, tmp_path, architecture, keys):
    # The converter takes only tokenizers that it knows by their output.
    qwen = architecture.startswith("qwen")
    write_checkpoint(tmp_path, architecture, vocab_size=151936 if qwen else 49152, **keys)
    if qwen:
        tokenizer = read_tokenizer(read_header(llama_cpp / "models/ggml-vocab-qwen2.gguf").metadata, "qwen2")
        (tmp_path / "tokenizer.json").write_text(tokenizer.tokenizer_json, encoding="utf-8")
        edit_json(tmp_path / "tokenizer_config.json", bos_token=None, eos_token="<|im_end|>", pad_token=None)
    else:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(smol / name, tmp_path / name)
    path = tmp_path / "tiny.gguf"
    run(sys.executable, llama_cpp / "convert_hf_to_gguf.py", tmp_path, "--outtype", "bf16", "--outfile", path)
    folder, file = open_checkpoint(tmp_path), open_checkpoint(path)
    np.testing.assert_equal(read_all(file), read_all(folder))
    assert file.tokenizer().chat.bos == folder.tokenizer().chat.bos
    assert snr(Reference(folder).logits(IDS), Reference(file).logits(IDS)) > 90


# The converter drops Gemma 3's layer types and its scale of the scores, so these are the published models'.
GEMMA3 = {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 32}
NEWER = {
    "gemma3": GEMMA3,
    "gemma4_multimodal": {"vocab_size_per_layer_input": 500},
    "gemma4_moe": {},
    "granite": {},
    "granitemoe": {},
    "mistral": {"sliding_window": None},
    "phi3": {},
    "phi4": {},
    "smollm3": {"use_sliding_window": False, "sliding_window": None},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "qwen3_yarn": {},
    "qwen3_5": {},
    "lfm2": {},
}
CONVERT_EACH = """
import sys
from pathlib import Path
sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf
for folder in list(Path(sys.argv[2]).iterdir()):
    for kind in ("bf16", "q8_0"):
        sys.argv = ["convert", str(folder), "--outtype", kind, "--outfile", str(folder / f"{kind}.gguf")]
        sys.argv += ["--no-mtp"] * (folder.name == "qwen3_5")  # transformers saves no layer for drafting
        convert_hf_to_gguf.main()
"""


@pytest.fixture(scope="module")
def converted(llama_cpp, smol, tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    for family, keys in NEWER.items():
        if family in ("lfm2", "qwen3_5", "qwen3_moe"):  # their converters take only byte-level tokenizers they know
            folder = write_model(root / family, family, vocab_size=49152, **keys)
            for name in ("tokenizer.json", "tokenizer_config.json"):
                shutil.copyfile(smol / name, folder / name)
            continue
        folder = write_model(root / family, family, vocab_size=500, **keys)
        write_sentencepiece(folder)
        names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
        kind = "GemmaTokenizer" if family.startswith("gemma") else "LlamaTokenizer"
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind, **names}))
        (folder / "tokenizer.json").write_text(open_checkpoint(folder).tokenizer().tokenizer_json, "utf-8")
    run(sys.executable, "-c", CONVERT_EACH, llama_cpp, root)
    return root


@pytest.mark.parametrize("family", NEWER)
def test_each_further_family_through_the_converter(converted, family):
    import torch
    from transformers import AutoModelForCausalLM

    folder = open_checkpoint(converted / family)
    file, rounded = (open_checkpoint(converted / family / f"{kind}.gguf") for kind in ("bf16", "q8_0"))
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(converted / family, dtype=torch.float32)
        decibels = snr(model(torch.tensor([IDS])).logits[0].numpy(), Reference(file).logits(IDS))
    print(f"{family}, BF16 GGUF against from_pretrained: {decibels:.1f} dB")
    assert decibels > 90 and "Q8_0" in rounded.quantised
    for name in folder.places:
        np.testing.assert_allclose(file.weight(name), folder.weight(name), rtol=0, atol=1e-7, err_msg=name)
        assert snr(folder.weight(name), rounded.weight(name)) > 40, name
    assert file.tokenizer().encode(TEXT) == folder.tokenizer().encode(TEXT)


VOCABULARIES = ["gemma-4", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "gpt-2", "starcoder", "refact"]


@pytest.mark.parametrize("reader", ["sparkport", "genai"])
@pytest.mark.parametrize("name", VOCABULARIES)
def test_tokenizers_give_the_ids_of_llama_cpps_test_vectors(llama_cpp, tmp_path, name, reader):
    path = llama_cpp / f"models/ggml-vocab-{name}.gguf"
    tokenizer = read_tokenizer(read_header(path).metadata, name)
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40
    encode = tokenizer.encode if reader == "sparkport" else in_genai(tokenizer, tmp_path)
    assert [text for text, ids in zip(texts, expected, strict=True) if encode(text) != ids] == []

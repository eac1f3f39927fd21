import gzip
import json
import tracemalloc

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, trainers

from sparkport.calibration.data import corpus, stretches, text_files
from sparkport.calibration.data.corpus import BUILT_IN, load_corpus, read_corpus
from sparkport.models.source import open_checkpoint
from sparkport.runtime import text
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.tokenizer import ChatFormat, Tokenizer

SLOW = pytest.mark.slow
CHAT = [{"role": "user", "content": "Où?\n\nhere"}, {"role": "assistant", "content": "42"}]
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
TOOL_CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "No."},
]
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    template = "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    return Tokenizer(open_checkpoint(checkpoint).tokenizer().tokenizer_json, ChatFormat(template=template))


def save(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return path
    listed, indent = "list" in path.name, None if path.suffix == ".jsonl" else 1
    data = (json.dumps(records, indent=indent) if listed else "\n".join(map(json.dumps, records))).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.JSONL.gz", "list.json", "list.json.gz", "lines.json", "list.jsonl", "a.parquet"]
)
@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "text": None, "id": 7},
        {"prompt": "Où?\n\nhere", "response": "42"},
        {"instruction": "Où?", "input": "here", "output": "42"},
        {"instruction": "Où?\n\nhere", "input": "", "output": "42"},
        {"question": "Où?", "context": "here", "answer": 42},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"conversations": [{"from": "human", "value": "Où?\n\nhere"}, {"from": "gpt", "value": "42"}]},
    ],
)
def test_every_form_of_an_exchange_is_the_same_chat(tokenizer, tmp_path, name, record):
    expected = tokenizer.encode("null<user>Où?\n\nhere<assistant>42")
    assert read_corpus([save(tmp_path / name, [record] * 2)], tokenizer).tokens == 2 * expected


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tool_calls_reach_the_template(tokenizer, tmp_path, name):
    turns = [("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", "No.")]
    sharegpt = {"conversations": [{"from": role, "value": value} for role, value in turns], "system": "Be brief."}
    expected = tokenizer.encode_chat(TOOL_CHAT, tools=TOOLS, reply=False)
    assert all(word in tokenizer.decode(expected) for word in ("parameters", "Oslo", "<tool>No."))
    for record in ({"messages": TOOL_CHAT, "tools": TOOLS}, sharegpt | {"tools": json.dumps([FUNCTION])}):
        assert read_corpus([save(tmp_path / name, [record])], tokenizer).tokens == expected


def test_a_folder_says_what_was_read_and_what_was_skipped(tokenizer, tmp_path, capsys):
    (tmp_path / "README.md").write_text("A card.")
    (tmp_path / "dataset_info.json").write_text('{"features": {}}')
    (tmp_path / "plot.png").write_bytes(b"\0")
    assert read_corpus([tmp_path], tokenizer).tokens == tokenizer.encode("A card.")
    save(tmp_path / "train.json", [{"text": "one"}])
    save(tmp_path / "train.parquet", [{"text": "two"}])
    assert read_corpus([tmp_path], tokenizer).parts == (tokenizer.encode("one\n"), tokenizer.encode("two\n"))
    read, skipped = capsys.readouterr().err.splitlines()[-1].split("Skipped")
    assert "train.json, train.parquet" in read
    assert all(f"{name} (" in skipped for name in ("README.md", "dataset_info.json", "plot.png"))


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"title": "b"}', 'line 2, has "title"'),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"', "line 3, is not valid JSON"),
        ("a.jsonl", b'{"text": "a\\ud83d"}', "line 1, has half of a character"),
        ("a.jsonl", b'{"messages": [{"role": "Assistant", "content": "a"}]}', "line 1.*no role 'Assistant'"),
        ("a.jsonl", b'{"messages": ["question"]}', "line 1.*a message is an object"),
        ("a.jsonl", b'{"text": "%s"}' % (b"a" * 300), "record over the limit"),
        ("a.json", b'[{"text": "a"}, {"text": ', "not valid JSON after 1 records"),
        ("a.json", b'[{"text": "%s' % (b"a" * 300), "record over the limit"),
        ("a.txt.gz", gzip.compress(b"some text")[:-9], "not a whole gzip file"),
        ("a.txt.gz", gzip.compress(b"a" * 2000), "over the limit of 1 GiB"),
        ("a.parquet", b"PAR1", "cannot be read as Parquet"),
    ],
    ids=range(11),
)
def test_a_bad_data_set_is_named(tokenizer, tmp_path, monkeypatch, name, data, words):
    monkeypatch.setattr(text_files, "MAX_RECORD", 200)
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 1000)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(SparkportError, match=words):
        read_corpus([tmp_path / name], tokenizer)


@pytest.mark.parametrize("splitting", ["prepend", *(pytest.param(name, marks=SLOW) for name in ("bytes", "metaspace"))])
def test_stretches_give_the_tokens_of_the_whole(monkeypatch, splitting):
    whole = "".join(file.read_text("utf-8")[:12000] for file in sorted(BUILT_IN.glob("*.txt")))
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel() if splitting == "bytes" else pre_tokenizers.Metaspace()
    theirs.train_from_iterator([whole], trainers.BpeTrainer(vocab_size=2500, show_progress=False))
    if splitting == "prepend":
        theirs.pre_tokenizer = None
        theirs.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    monkeypatch.setattr(stretches, "STRETCH", 5000)
    for sample in (whole, whole.replace(" ", "").replace("\n", "")):
        pieces = (sample[at : at + 999] for at in range(0, len(sample), 999))
        parts = list(stretches.encode_in_stretches(Tokenizer(theirs.to_str(), ChatFormat()), pieces))
        assert len(parts) > 3 and np.concatenate(parts).tolist() == theirs.encode(sample).ids


@pytest.mark.parametrize(
    "name", ["one-line.txt", *(pytest.param(n, marks=SLOW) for n in ("one-line.json", "lines.jsonl"))]
)
def test_a_large_text_is_sampled_from_end_to_end_or_from_its_start(tokenizer, tmp_path, monkeypatch, name):
    monkeypatch.setattr(corpus, "WHOLE_EXCERPTS", 16)
    monkeypatch.setattr(corpus, "_SEARCHED_TOKENS", 1)
    count, path = 5000, tmp_path / name
    texts = [f"#{i}#".ljust(2000, "x") for i in range(count)]
    records = [{"text": text} for text in texts]
    if name.endswith(".jsonl"):
        save(path, records)
    else:
        path.write_text(json.dumps(records) if name.endswith(".json") else "".join(texts))
    tracemalloc.start()
    spread, start = (read_corpus([path], tokenizer, 2048, from_start=start).tokens for start in (False, True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2
    seen = [int(number) for number in tokenizer.decode(spread).split("#") if number.isdigit()]
    assert {4 * number // count for number in seen} == {0, 1, 2, 3}
    assert 2048 <= len(start) < 70000 and tokenizer.decode(start).startswith(texts[0])


def test_random_tokens_are_never_taken_in_silence(capsys):
    assert len(load_corpus([], None, 300, 50).tokens) == 50
    assert "no tokenizer, so random tokens" in capsys.readouterr().err

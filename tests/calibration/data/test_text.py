import json
import shutil

import pytest

from sparkport.calibration.data.corpus import BUILT_IN, read_corpus
from sparkport.calibration.data.windows import cut_windows
from sparkport.calibration.recipe import METHODS
from sparkport.export import plan
from sparkport.models.source import open_checkpoint
from sparkport.runtime.errors import SparkportError
from tests.bundles import manifest
from tests.conftest import SMALL

TEXT = "Première ligne.\nSecond line, 第三。\n"


@pytest.fixture(scope="module")
def source(checkpoint):
    return open_checkpoint(str(checkpoint))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_text_reads_the_same_however_it_was_saved(source, tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mes écrits").mkdir()
    (tmp_path / "mes écrits" / "a.txt").write_text(TEXT, encoding, newline=newline)
    (tmp_path / "mes écrits" / "._a.txt").write_bytes(b"\0\5\26")
    for path in ("~/mes écrits", "~/mes écrits/a.txt"):
        assert read_corpus([type(tmp_path)(path)], source.tokenizer()).tokens == source.tokenizer().encode(TEXT)


def test_chats_go_through_the_template(source, tmp_path):
    chat = [{"role": "user", "content": "a\u2028b"}, {"role": "assistant", "content": "c"}]
    sharegpt = {"conversations": [{"from": "human", "value": "a\u2028b"}, {"from": "gpt", "value": "c"}]}
    lines = [json.dumps(form, ensure_ascii=False) for form in ({"messages": chat}, chat, sharegpt)]
    (tmp_path / "c.jsonl").write_text("\n\n".join(lines), "utf-8")
    assert read_corpus([tmp_path / "c.jsonl"], source.tokenizer()).tokens == 3 * source.tokenizer().encode_chat(
        chat, reply=False
    )


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.txt", "café".encode("cp1252"), "Save it as UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16 without"),
        ("a.txt", b" \n", "no text"),
        ("a.jsonl", b'{"text": "a"}\n{"prompt": "b"}', "line 2"),
        ("a.jsonl", b"7", "line 1"),
        ("a.json", b'[{"text": "a"}, {"prompt": "b"}]', "item 2"),
    ],
)
def test_an_unreadable_text_is_named(source, tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(SparkportError, match=words):
        read_corpus([tmp_path / name], source.tokenizer())


def test_windows_hold_some_out_and_show_bos_in_mid_sequence_but_never_twice(source):
    corpus = read_corpus([BUILT_IN / "english.txt"], source.tokenizer())
    windows = cut_windows(corpus, source.tokenizer(), 0, source.spec, 1024, 4096, 2)
    assert len(windows.fitted) == 16 and len(windows.held_out) == 2
    assert not [window for window in windows.held_out if window in windows.fitted]
    assert any(0 in window for window in windows.fitted) and all(window[0] != 0 for window in windows.fitted)


def test_only_a_line_break_or_a_chats_own_opening_follows_the_first_token(source):
    tokenizer = source.tokenizer()
    corpus, line_break = read_corpus([BUILT_IN / "english.txt"], tokenizer), tokenizer.encode("\n")
    windows = cut_windows(corpus, tokenizer, 0, source.spec, 1024, 4096, 2)
    *prose, chat = windows.held_out + windows.fitted
    assert line_break and all(window[: len(line_break)] == line_break for window in prose)
    assert chat[:-1] == read_corpus([BUILT_IN / "chat.jsonl"], tokenizer).tokens[1:256]
    assert {len(window) for window in prose} == {256}


@pytest.fixture(scope="module")
def kl_without(cli, make, checkpoint):
    def kl_without(*methods):
        flags = [flag for method in methods for flag in ("--without", method)]
        bundle = make("build", "--model", checkpoint, "--recipe", "w4a16", "--calibration-tokens", 2048, *SMALL, *flags)
        assert set(manifest(bundle)["settings"]["methods"]) == set(METHODS) - set(methods)
        return cli("eval", bundle, "--json").json["kl"]

    return kl_without


def test_the_methods_help_and_can_be_switched_off(cli, w4_bundle, kl_without):
    kl = cli("eval", w4_bundle, "--json").json["kl"]
    assert kl < 0.9 * kl_without(*METHODS) and kl < kl_without("gptq", "fit_outputs")
    assert kl_without("rotate", "first_token") < 2 * kl


def test_slices_hand_over_in_one_encoding(cli, make, checkpoint, monkeypatch, w8_bundle):
    monkeypatch.setattr(plan, "SLICE_LAYERS", 2)
    bundle = make("build", "--model", checkpoint, "--calibration-tokens", 2048, *SMALL)
    first, second, head = manifest(bundle)["slices"]
    assert first["encodings"]["layer1.hidden"] == second["encodings"]["layer1.hidden"]
    assert second["encodings"]["layer3.hidden"] == head["encodings"]["layer3.hidden"]
    sliced, whole = (cli("eval", folder, "--json").json["kl"] for folder in (bundle, w8_bundle))
    assert sliced == pytest.approx(whole, rel=0.1)


def test_a_whole_float_bundle_calibrates_without_its_source(cli, make, checkpoint, tmp_path):
    moved = shutil.copytree(checkpoint, tmp_path / "source")
    floats = make("export", "--model", moved, "--context", 16)
    shutil.rmtree(moved)
    bundle = make("calibrate", floats, "--quick")
    assert cli("verify", bundle, "--out", tmp_path / "p").refused("pass it with --model")
    assert cli("verify", bundle, "--model", checkpoint, "--out", tmp_path / "p", "--min-snr", 30).status == 0
    assert cli("calibrate", floats, "--out", floats).refused("would be lost")
    assert cli("calibrate", bundle, "--out", tmp_path / "again").refused("already")


def test_a_middle_slice_calibrates_on_text(cli, make, checkpoint, tmp_path):
    bundle = make("calibrate", make("export", "--model", checkpoint, "--layers", "1:3", "--context", 30), "--quick")
    assert cli("verify", bundle, "--out", tmp_path / "p", "--min-snr", 30).status == 0


def test_little_text_falls_back_to_plain_rounding_and_says_so(cli, checkpoint, tmp_path):
    (tmp_path / "short.txt").write_text(TEXT * 3, "utf-8")
    run = cli("build", "--model", checkpoint, *SMALL, "--text", tmp_path / "short.txt", "--out", tmp_path / "b")
    assert "plain rounding" in run.out and "need 2048" in run.out and "too few samples" in run.out
    assert "gptq" not in manifest(tmp_path / "b")["settings"]["methods"]


def test_a_config_alone_gives_random_weights(cli, make, checkpoint, tmp_path):
    bundle = make("build", "--config", checkpoint / "config.json", "--quick", *SMALL)
    result = cli("eval", bundle, "--json").json
    assert result["random_weights"] and result["text"] == "random tokens" and result["snr_db"] > 25
    assert not result["calibration_text"]
    assert cli("generate", bundle, "--prompt", "hi").refused("no tokenizer")

import numpy as np
import pytest
import safetensors.numpy

import sparkport
from sparkport.calibration.draft_table import add_draft_table
from sparkport.runtime.bundle.bundle import Bundle, record_files, write_manifest
from sparkport.runtime.generate.draft_table import FILE, DraftTable, sample_answers
from sparkport.runtime.generate.drafting import Drafter
from sparkport.runtime.generate.sampling import Sampling
from tests.bundles import copy
from tests.talking import talking_bundle
from tests.tiny import write_checkpoint


@pytest.fixture(scope="module")
def talking(tmp_path_factory):
    return talking_bundle(tmp_path_factory.mktemp("talking"))[1]


def test_a_text_that_repeats_is_drafted_as_one_long_path():
    assert Drafter(DraftTable(), [*range(20), 50, *range(8)]).draft(4) == ([7, 8, 9, 10], [-1, 0, 1, 2])


def test_the_tree_holds_the_likeliest_paths():
    table = DraftTable([1])
    for _ in range(100):
        table.learn((1,), {2: 0.6, 3: 0.3, 4: 0.1})
        table.learn((2,), {5: 0.9, 6: 0.1})
    table.rows[()] = 1, {}
    drafter = Drafter(table, [1])
    assert drafter.draft(5) == ([1, 2, 5, 3, 4], [-1, 0, 1, 0, 0])
    drafter.add(9, np.zeros(300, np.float32))
    drafter.add(7, np.eye(300, dtype=np.float32)[8] * 30)
    drafter.add(9, np.zeros(300, np.float32))
    assert drafter.draft(2).tokens == [9, 8], "it learns from the logits"


def test_speculative_sampling_keeps_the_models_distribution(talking):
    model, prompt, runs = sparkport.load(talking), [0, 40, 41], 600

    def chances(tokens):
        logits = model.logits(prompt + tokens)[-1]
        top = np.argsort(-logits)[:2]
        return zip(top.tolist(), np.exp(logits[top] / 2) / np.exp(logits[top] / 2).sum(), strict=True)

    expected = {(a, b, c): p * q * r for a, p in chances([]) for b, q in chances([a]) for c, r in chances([a, b])}
    # A table that knows half of the paths would tilt the answers towards them, if a guess had any say.
    table = model.require_decoder().table
    for path in list(expected)[::2] * 50:
        table.learn_text([*prompt, *path])
    table.prune(table.rows)
    counts, passes = dict.fromkeys(expected, 0), 0
    for seed in range(runs):
        counts[tuple(model.generate_tokens(prompt, 3, Sampling(temperature=2, top_k=2, seed=seed)))] += 1
        passes += model.last.draft_passes + model.last.decode_passes
    assert passes < 1.5 * runs, "guesses should be taken"
    chi_square = sum((counts[path] - runs * p) ** 2 / (runs * p) for path, p in expected.items())
    assert chi_square < 24.3  # 7 degrees of freedom, one chance in 1,000


def test_a_built_table_holds_the_models_own_choices(make, tmp_path):
    source = write_checkpoint(tmp_path / "model", "llama", num_hidden_layers=1, tie_word_embeddings=False)
    folder = make("build", "--model", source, "--recipe", "fp32", "--context", 640, "--chunk", 64, "--draft", 4)
    add_draft_table(Bundle(folder))
    assert FILE not in Bundle(folder).manifest.files
    add_draft_table(Bundle(folder), 640)
    model = sparkport.load(folder)
    tokenizer, table = model.bundle.tokenizer, DraftTable.of(model.bundle)
    question, answer = next(sample_answers(tokenizer))
    prompt = tokenizer.encode_chat([{"role": "user", "content": question}], thinking=False)
    logits = model.logits(prompt + answer)[len(prompt) - 1 :]
    once = [at for at in range(3, len(answer)) if table.rows[tuple(answer[at - 3 : at])][0] == 1]
    assert len(once) > 50
    for at in once:
        assert table.rows[tuple(answer[at - 3 : at])][1].keys() == {answer[at], *np.argsort(-logits[at])[:8].tolist()}


@pytest.mark.parametrize(("version", "message"), [("2", "Upgrade sparkport"), ("1", "damaged")])
def test_a_table_that_cannot_be_read_is_refused(talking, tmp_path, version, message):
    bundle = Bundle(copy(talking, tmp_path))
    safetensors.numpy.save_file({"other": np.zeros(1)}, bundle.folder / FILE, {"version": version})
    files = bundle.manifest.files | record_files(bundle.folder, [FILE])
    write_manifest(bundle.folder, bundle.manifest.replace(files=files))
    with pytest.raises(sparkport.SparkportError, match=message):
        list(sparkport.load(bundle.folder).generate("hi", 3, speculate=True))

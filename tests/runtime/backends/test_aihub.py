"""AI Hub is never contacted: `qai_hub.Client` is a fake that is bound to the real signatures."""

import io
import sys

import numpy as np
import pytest

import sparkport
from sparkport.runtime.backends import open_backend
from sparkport.runtime.errors import BackendError, SparkportError
from tests.runtime.backends.graphs import TOKENS, WIDTH, assert_same, samples

pytest.importorskip("qai_hub")
from tests.runtime.backends.fake_hub import TOKEN

S25 = "aihub://Samsung Galaxy S25"
pytestmark = pytest.mark.usefixtures("hub")


def run(graph, batch):
    with open_backend(S25) as backend:
        return backend.run(graph, batch)


def test_logits_equal_local_qnn(small_bundle, local_logits):
    with sparkport.load(small_bundle, S25) as model:
        np.testing.assert_array_equal(model.logits(TOKENS), local_logits)


@pytest.mark.parametrize(
    "deliver",
    [
        lambda outputs: dict(reversed(outputs.items())),
        lambda outputs: dict(reversed([(f"output_{i}", arrays) for i, arrays in enumerate(outputs.values())])),
    ],
    ids=["reordered", "renamed and reordered"],
)
def test_outputs_find_their_names(hub, graph, local, deliver):
    hub.deliver, batch = deliver, samples(2)
    assert_same(run(graph, batch), local.run(graph, batch))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"failure": f"Bad token {TOKEN}: err 5000"}, r"failed: Bad token \[token\].*does not suit"),
        ({"deliver": lambda outputs: None}, "returned no outputs"),
        ({"deliver": lambda outputs: dict(zip("ab", outputs.values(), strict=True))}, "returned a, b, which do not"),
        ({"deliver": lambda outputs: {k: [v[0].astype("float32")] for k, v in outputs.items()}}, "1 of uint16"),
        ({"units": ("NPU", "CPU", "GPU")}, r"2 of 3 ops off the NPU: op1 \(CPU\), op2 \(GPU\)"),
        ({"units": ()}, "no profile"),
    ],
)
def test_a_bad_job_gives_no_result_and_is_not_picked_up_again(hub, graph, fault, words):
    batch, sound = samples(1), {name: getattr(hub, name) for name in fault}
    vars(hub).update(fault)
    with pytest.raises(BackendError, match=words):
        run(graph, batch)
    vars(hub).update(sound)
    run(graph, batch)
    assert (len(hub.jobs), len(hub.models)) == (2, 1)


@pytest.mark.parametrize(
    ("interruption", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (TimeoutError(), BackendError), (OSError(TOKEN), BackendError)],
)
def test_a_running_job_is_picked_up_and_the_token_never_shows(hub, graph, local, capsys, interruption, raised):
    hub.interruption, batch = interruption, samples(2)
    with pytest.raises(raised) as caught:
        run(graph, batch)
    assert_same(run(graph, batch), local.run(graph, batch))
    assert len(hub.jobs) == 1
    printed = capsys.readouterr()
    assert printed.out == "" and "Uploading with [token]" in printed.err
    assert TOKEN not in printed.err + str(caught.value)


def test_a_run_that_ended_well_is_really_run_again_and_a_lost_upload_is_made_again(hub, graph):
    batch = samples(1)
    with open_backend(S25) as backend:
        backend.run(graph, batch)
        backend.run(graph, batch)
    hub.models.clear()
    run(graph, batch)
    assert (len(hub.jobs), list(hub.models)) == (3, ["m1"])


def test_jobs_keep_within_the_size_limit(hub, graph):
    with open_backend(S25) as backend:
        assert backend.job_bytes < 2e9
        backend.job_bytes = 2 * (2 * 2 * WIDTH) + 1
        backend.run(graph, samples(5))
        assert [job.runs for job in hub.jobs] == [2, 2, 1]
        backend.job_bytes = WIDTH
        with pytest.raises(BackendError, match="may hold 512"):
            backend.run(graph, samples(1))


@pytest.mark.parametrize(
    ("terminal", "answer", "agreed"), [(False, "y\n", False), (True, "\n", False), (True, "Y\n", True)]
)
def test_it_asks_before_uploading(monkeypatch, terminal, answer, agreed):
    monkeypatch.delenv("SPARKPORT_AIHUB_UPLOAD")
    monkeypatch.setattr(sys, "stdin", type("Input", (io.StringIO,), {"isatty": lambda _: terminal})(answer))
    if agreed:
        assert open_backend(S25).device.soc == "8elite"
    else:
        with pytest.raises(SparkportError, match=r"Nothing was uploaded.*SPARKPORT_AIHUB_UPLOAD=yes"):
            open_backend(S25)


def test_what_is_refused_at_once(hub, monkeypatch):
    def refused(words, name=S25, soc=None):
        with pytest.raises(SparkportError, match=words):
            open_backend(name, soc)

    refused("Name a device", "aihub://")
    refused("Try Samsung Galaxy S25", "aihub://Galaxy S52")
    refused("no device 'Google Pixel 9' with a Hexagon", "aihub://Google Pixel 9")
    refused("is a Snapdragon 8 Elite", soc="8gen3")
    hub.release = "2.10"
    refused("offers QAIRT 2.9, 2.10, which cannot load")
    del hub.config
    refused("qai-hub configure")
    monkeypatch.setitem(sys.modules, "qai_hub", None)
    refused(r"sparkport\[aihub\]")


def test_bench_adds_up_the_jobs_own_times(cli, small_bundle):
    result = cli("bench", small_bundle, "--backend", S25, "--runs", 3, "--prompt-tokens", 9, "--ops", "--json").json
    assert {(graph["median_seconds"], graph["load_seconds"]) for graph in result["graphs"]} == {(0.003, 0.25)}
    assert result["graphs"][0]["ops"][0] == {"name": "op1", "cost": 11, "unit": "cycles"}
    # Eight tokens and then one through the layer, and the last row through the head.
    assert (result["rates_from"], result["first_token_seconds"]) == ("graphs", pytest.approx(0.009))
    assert result["decode_tokens_per_second"] == pytest.approx(1 / 0.006)

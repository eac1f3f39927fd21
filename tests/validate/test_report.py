import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.npu.estimate import Cost, Estimate
from sparkport.validate.gate.record import CaseRow, Check, GraphRow, Limits, Validation
from sparkport.validate.gate.verdict import read_validation, read_verdict
from sparkport.validate.report.headline import headline
from sparkport.validate.result import write_result
from sparkport.validate.scores import Band, Evaluation
from tests.validate.faults import copy, flip_byte, reseal

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
OFFLINE += " --disable-component-update --disable-sync"
MARKUP = '</pre></title><script>document.title="ran"</script><img src=x>'


class Page(HTMLParser):
    """Each element's tag and attributes, and the text inside each tag and id."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.texts, self._open = [], {}, []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag not in ("meta", "img", "br"):
            self._open.append([self.texts.setdefault(key, []) for key in (tag, dict(attributes).get("id")) if key])
            for texts in self._open[-1]:
                texts.append("")

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        for texts in {id(texts): texts for element in self._open for texts in element}.values():
            texts[-1] += data


@pytest.fixture(scope="module")
def bisection(cli, short_bundle, tmp_path_factory):
    path = tmp_path_factory.mktemp("bisection") / "bisect.json"
    assert cli("bisect", short_bundle, "--tokens", 12, "--out", path).status == 0
    return path


@pytest.fixture
def bundle(short_bundle, tmp_path):
    """Gated on the emulator, by a record whose every text is markup."""
    folder = shutil.copytree(short_bundle, tmp_path / "<b onclick=x>é & co" if os.name != "nt" else tmp_path / "é & co")
    counts = dict.fromkeys(("prompt_tokens", "output_tokens", "seconds", "peak_memory_bytes"), 1)
    texts = dict.fromkeys(("name", "prompt", "expect", "final_answer", "detail", "generated_on"), MARKUP)
    outputs = {"output": f"{MARKUP} is blue today", "reference_output": f"{MARKUP} is green today"}
    flags = dict.fromkeys(("matched_expected", "finished_by_eos", "reference_matched"), True)
    origin = {"model": MARKUP, "recipe": "w8a16", "random_weights": False, "backend": "qnn", "where": "emulated"}
    scores = dict.fromkeys(("kl_p99", "ppl", "reference_ppl", "ppl_ratio", "snr_db"), 1) | {"kl": 0.002, "top1": 0.965}
    text = {"text": MARKUP, "calibration_text": False, "windows": 1, "window_tokens": 40, "tokens": 40}
    bands = [Band(first=at, last=at + 23, tokens=24, kl=kl) for at, kl in ((0, 0.001), (24, 0.01))]
    graph = {"graph": "prefill", "context": 48, "against": "fp32", "tokens": 48, "longest_gap": 0, "fault": None}
    validation = Validation(
        **origin,
        evaluation=Evaluation(**origin, **scores, **text, kl_stderr=None),
        graphs=[GraphRow(**graph, kl=0.0055, max_kl=0.01, by_position=bands)],
        not_checked=[MARKUP],
        soc="8elite",
        complete=True,
        bundle_sha256=Bundle(folder).sha256,
        checks=[Check(name="files", passed=True, detail=MARKUP)],
        cases=[CaseRow(**counts, **texts, **outputs, **flags, finish="stop", status="passed")],
    )
    write_result(folder / "validation.json", validation)
    return folder


@pytest.fixture
def report(cli, tmp_path):
    def report(bundle, *flags):
        run = cli("report", bundle, "--out", tmp_path / "report.html", *flags)
        assert run.status == 0, run.err
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return report


def check_page(page, bundle, bisection):
    assert page.texts["verdict"] == ["Passed"] and "emulator for the 8elite, not a device" in page.texts["header"][0]
    assert bundle.name in page.texts["header"][0] and page.texts["title"][0] == "short w8a16: Passed"
    assert "96 times in 100" in page.texts["advice"][0] and MARKUP in page.texts["unchecked"][0]
    assert re.search(
        r"96\.5%\s+at least 93%on 40 tokens.*0\.00200\s+at most 0\.01on 40", page.texts["figures"][0], re.S
    )
    assert "--quick, 256 tokens" in page.texts["made"][0] and "A real chip" in page.texts["unchecked"][0]
    assert [text.strip() for text in page.texts["pre"]] == [f"{MARKUP} is {c} today" for c in ("blue", "green")]
    assert page.texts["mark"][1:] == ["blue", "green"]
    assert not {"script", "img", "link", "iframe", "a"} & {tag for tag, _ in page.elements}
    assert not {"src", "href", "onclick"} & {name for _, attributes in page.elements for name in attributes}
    layers = json.loads(bisection.read_text())["layers"]
    cells = [attributes["title"] for tag, attributes in page.elements if tag == "td" and "title" in attributes]
    shown = {stage: float(own) for cell in cells for stage, own in re.findall(r"^(\S+): ([\d.]+) dB", cell)}
    assert shown == {row["stage"]: row["own_db"] for layer in layers for row in layer["stages"]}
    shades = {
        cell["title"].partition(":")[0]: cell["class"] for _, cell in page.elements if "limit" in cell.get("title", "")
    }
    for row in (row for layer in layers for row in layer["stages"]):
        assert shades[row["stage"]] == f"s{np.digitize(row['own_db'] - row['limit_db'], [0, 3, 10, 20])}"
    heights = [float(attributes["cy"][:-1]) for tag, attributes in page.elements if tag == "circle"]
    assert len(heights) == 2 + 2 * len(layers) and 100 > heights[0] > heights[1] > 0  # of 0.001 and 0.01
    own = [layer["own_db"] for layer in layers]
    assert np.argsort(heights[2 : 2 + len(own)]).tolist() == np.argsort(own).tolist()  # more error lies higher
    # 2 KV heads of 32 values, K and V at 2 bytes: 7 slots in the sliding layer and 4096 in the full one.
    assert re.search(r"4,096\s+1\.0 MiB\s*2\.0 MiB", page.texts["sizes"][0])


def test_the_page_shows_what_was_measured_and_all_text_as_text(report, bundle, bisection):
    html = report(bundle, "--bisection", bisection)
    check_page(Page(html), bundle, bisection)
    assert "://" not in html and "url(" not in html


@pytest.mark.skipif(BROWSER is None, reason="there is no Chromium")
def test_the_page_in_a_browser(report, bundle, bisection, tmp_path):
    report(bundle, "--bisection", bisection)
    flags = [*OFFLINE.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *flags, "--dump-dom", (tmp_path / "report.html").as_uri()]
    check_page(
        Page(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()), bundle, bisection
    )


@pytest.mark.parametrize(
    ("quick", "changes", "says"),
    [
        (True, {"where": "hardware"}, "without --quick"),
        (False, {}, "check it on a device"),
        (False, {"where": "hardware", "limits": Limits(max_kl=1, min_top1=0.93)}, "looser limits"),
        (False, {"where": "hardware"}, "Read what was not checked"),
        (False, {"where": "hardware", "not_checked": [], "format_version": 1}, "Read what was not checked"),
        (False, {"where": "hardware", "not_checked": []}, "ready to ship for the 8elite"),
        (False, {"complete": False, "checks": [Check(name="graphs", passed=False, detail="")]}, "Do not ship"),
    ],
)
def test_the_first_sentence_says_what_to_do(bundle, quick, changes, says):
    opened = Bundle(reseal(bundle, calibration=Bundle(bundle).manifest.calibration.replace(quick=quick)))
    validation = read_validation(bundle).replace(bundle_sha256=opened.sha256, **changes)
    write_result(bundle / "validation.json", validation)
    assert says in headline(opened, read_verdict(bundle, opened.sha256), validation, None, None).advice


def test_figures_that_are_not_finite_are_shown(report, bundle, bisection):
    validation = read_validation(bundle)
    [row], nan = validation.graphs, float("nan")
    fault = row.by_position[1].replace(kl=nan)
    graphs = [row.replace(kl=nan, fault=fault, by_position=(row.by_position[0], fault))]
    scores = validation.evaluation.replace(kl=nan, snr_db=nan)
    write_result(bundle / "validation.json", validation.replace(complete=False, evaluation=scores, graphs=graphs))
    page = Page(report(bundle, "--bisection", bisection))
    assert "wrong at positions 24 to 47" in page.texts["positions"][0] and "not finite" in page.texts["figures"][0]


def test_the_verdict_is_of_the_bundle_as_it_is(cli, report, bundle, bisection, tmp_path):
    reseal(bundle, source=Bundle(bundle).manifest.source.replace(name=MARKUP))
    assert cli("report", bundle, "--bisection", bisection).refused("another bundle")
    flip_byte(bundle / "head.data")
    page = Page(report(bundle))
    assert (
        page.texts["verdict"] == ["Damaged"]
        and page.texts["h1"] == [f"{MARKUP} w8a16, a quick trial build"]
        and "checks" not in page.texts
    )


def test_without_a_gate_it_measures_and_generates(report, clipped_bundle):
    page = Page(report(clipped_bundle, "--prompt", "Hi"))
    assert page.texts["verdict"] == ["Failed"] and "layer1.attn_residual" in page.texts["depth"][0]
    ours, theirs = page.texts["pre"]
    assert ours != theirs and len(page.texts["mark"]) == 3


def test_estimates_are_called_estimates(report, short_bundle, bisection, tmp_path):
    bundle, cost = (
        Bundle(copy(short_bundle, tmp_path)),
        Cost(cycles=123456, read_bytes=2048, spill_bytes=0, floor_bytes=1),
    )
    estimate = Estimate.model_construct(
        **dict.fromkeys(name for name, field in Estimate.model_fields.items() if field.is_required())
        | {"model": "short", "random_weights": False, "settings": bundle.settings, "graphs": (), "decode": cost}
        | {"decode_cycles_per_token": 123456, "decode_read_over_floor": 1.0, "bundle_sha256": bundle.sha256}
    )
    (bundle.folder / "estimate.json").write_text(estimate.model_dump_json())
    page = Page(report(bundle.folder, "--bisection", bisection))
    assert page.texts["verdict"] == ["Not gated"]
    assert all(words in page.texts["estimate"][0] for words in ("123,456", "Estimated cycles", "No device was timed"))


def test_bad_input(cli, bundle, bisection, tmp_path):
    assert cli("report", bundle, "--out", tmp_path).refused("is a folder")
    assert cli("report", bundle, "--out", bundle / "manifest.json").refused("file of the bundle")
    assert cli("report", bundle, "--out", bisection, "--bisection", bisection).refused("an input")
    assert cli("report", bundle, "--bisection", bundle / "validation.json").refused("bisect --out")

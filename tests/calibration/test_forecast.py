import shutil
from types import SimpleNamespace

import pytest

from sparkport.calibration import forecast, quantise
from sparkport.export.staging import Staging
from tests.conftest import SMALL


def test_a_short_build_says_nothing_and_a_long_one_gives_its_time_and_disk(capsys, tmp_path):
    forecast.announce(forecast.Forecast(1e9, 1e9, 1e6, 1 << 20, 1 << 20), tmp_path)
    assert not capsys.readouterr().err
    forecast.announce(forecast.Forecast(1e19, 0, 0, 1 << 29, 1 << 29), tmp_path)
    assert "hours and 1.0 GiB of disk, of which the bundle keeps 0.5 GiB" in capsys.readouterr().err


def test_the_disk_is_forecast_and_a_small_one_is_warned_of(cli, checkpoint, tmp_path, monkeypatch):
    expected, used, publish = [], [], Staging.publish

    def announce(counted, folder):
        expected.extend([counted.scratch_bytes, folder])
        forecast.announce(counted, folder)

    def measure_and_publish(*arguments):
        used.append(sum(file.stat().st_size for file in expected[1].rglob("*.npy")))
        return publish(*arguments)

    monkeypatch.setattr(quantise, "announce", announce)
    monkeypatch.setattr(Staging, "publish", measure_and_publish)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    run = cli("build", "--model", checkpoint, "--calibration-tokens", 4096, *SMALL, "--out", tmp_path / "b")
    assert run.status == 0 and "put --out on another disk" in run.err
    assert expected[0] == pytest.approx(used[0], rel=0.4)

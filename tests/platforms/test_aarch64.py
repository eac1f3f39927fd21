import pytest

import sparkport

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bundle(aarch64, cli):
    """Built and given its reference on the host, as for a real board."""
    work, flags = aarch64.work, ("--quick", "--context", 64, "--chunk", 32, "--draft", 0)
    assert cli("build", "--model", work / "model", *flags, "--out", work / "bundle").status == 0
    flags = "--cases", work / "cases.json", "--windows", 2, "--no-emulator"
    assert cli("gate", work / "bundle", *flags, "--save-reference", work / "reference").status == 0
    return work / "bundle"


def test_it_generates_and_gates_without_torch(aarch64, bundle):
    assert "No module named 'torch'" in aarch64.python("-c", "import torch").err
    with sparkport.load(bundle) as model:
        "".join(model.generate("Hi", max_tokens=3, temperature=0))
    answer = aarch64.ok("generate ../bundle --prompt Hi --max-tokens 3 --temperature 0")
    assert answer["tokens"] == list(model.last.tokens)
    assert aarch64.ok("gate ../bundle --reference ../reference --cases ../cases.json")["complete"]


def test_compiling_without_an_npu_is_refused(aarch64, bundle):
    assert aarch64.python("-m", "sparkport", "compile", "../bundle", "--soc", "8elite").refused(
        "needs an NPU even to compile"
    )


def test_a_device_file_without_its_library_is_no_npu(aarch64):
    (device := aarch64.launcher.parent / "root/dev/fastrpc-cdsp").touch()
    try:
        run = aarch64.python("-m", "sparkport", "doctor", "--backend", "qnn")
    finally:
        device.unlink()
    assert run.status != 0 and "libcdsprpc.so" in run.out and "hardware" not in run.out

"""Stands in for qnn-net-run: it enforces the documented rules, and runs the pushed binary on the emulator."""

import argparse
import json
import os
import re
import sys
import time
from pathlib import Path

STATE = json.loads(Path(os.environ["PHONE"], "state.json").read_text())
SOC_MODELS = {"SM8750": (69, 79), "SM8550": (43, 73)}


def parse():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("backend", "retrieve_context", "input_list", "output_dir"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("use_native_input_files", "use_native_output_files"):
        parser.add_argument(f"--{name}", action="store_true", required=True)
    parser.add_argument("--perf_profile", choices=["burst", "balanced", "default"])
    parser.add_argument("--config_file")
    parser.add_argument("--profiling_level", choices=["basic", "detailed"])
    parser.add_argument("--num_inferences", type=int)
    parser.add_argument("--keep_num_outputs", type=int)
    return parser.parse_args()


def check_paths(backend, htp):
    ours = Path(os.environ["PHONE_LIBRARY_PATH"].split(":")[0])
    for name in (backend, f"libQnnHtpV{htp}Stub.so", "libQnnSystem.so"):
        if not (ours / name).is_file():
            sys.exit(f"Unable to load backend. dlerror(): library {name} not found")
    first, *others = os.environ.get("ADSP_LIBRARY_PATH", "").split(";")
    if not Path(first, f"libQnnHtpV{htp}Skel.so").is_file():
        sys.exit("[ ERROR ] Stub lib id mismatch: expected (v2.51.0), detected (v2.28.0)")
    if not {"/vendor/dsp/cdsp", "/vendor/lib/rfsa/adsp"} <= set(others):
        sys.exit("[ ERROR ] Transport layer setup failed: 14001")


def check_clocks(options):
    """A phone would run on at its default clocks, and say nothing."""
    if not options.config_file:
        sys.exit("[ ERROR ] --perf_profile does nothing without the HTP extension")
    extension = json.loads(Path(options.config_file).read_text())["backend_extensions"]
    assert extension["shared_library_path"] == "libQnnHtpNetRunExtensions.so"
    assert Path(os.environ["PHONE_LIBRARY_PATH"].split(":")[0], extension["shared_library_path"]).is_file()
    [device] = json.loads(Path(extension["config_file_path"]).read_text())["devices"]
    assert [core["perf_profile"] for core in device["cores"]] == [options.perf_profile] == ["burst"]


def load(binary, name, inputs, outputs, provider):
    import numpy as np
    from onnx import helper

    from sparkport.runtime.backends.htp import open_session
    from sparkport.runtime.npu.chips import find_chip

    ports = [
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(np.dtype(t)), s) for n, t, s in tensors]
        for tensors in (inputs, outputs)
    ]
    attributes = {"source": "QNNExecutionProvider", "main_context": 1, "embed_mode": 0, "ep_cache_context": binary.name}
    node = helper.make_node(
        "EPContext", *([p.name for p in side] for side in ports), name, domain="com.microsoft", **attributes
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    loader = binary.with_name(f"{os.getpid()}.onnx")
    model = helper.make_model(helper.make_graph([node], "g", *ports), ir_version=10, opset_imports=opsets)
    loader.write_bytes(model.SerializeToString())
    try:
        return open_session(loader, find_chip(STATE["soc"]), provider=provider)
    finally:
        loader.unlink()


def main():
    options, (soc_model, htp) = parse(), SOC_MODELS[STATE["soc"]]
    check_paths(options.backend, htp)
    check_clocks(options)
    if STATE.get("hang"):
        time.sleep(600)
    if STATE.get("failure"):
        sys.exit(STATE["failure"])
    import numpy as np

    from sparkport.runtime.files import file_sha256
    from sparkport.runtime.npu.loaders import read_loader

    binary, out, lists = Path(options.retrieve_context), Path(options.output_dir), options.input_list.split(",")
    found = read_loader(Path(os.environ["PHONE"], "loaders", file_sha256(binary)))  # the real one reads the binary
    if found.target.soc_model != soc_model:
        sys.exit("[ ERROR ] Failed to create context from binary with err 5000")
    assert len(lists) == 1, "the emulator cannot load a binary of several graphs"
    name, inputs, outputs = found.name, sorted(found.ports.inputs), sorted(found.ports.outputs)
    assert all(re.fullmatch("[a-z0-9_]+", tensor[0]) for tensor in inputs + outputs)
    out.mkdir()
    log = out / "qnn-profiling-data_0.log"
    provider = {"profiling_level": "detailed", "profiling_file_path": "ops.csv"}
    started = time.perf_counter()
    session = load(binary, name, inputs, outputs, provider if options.profiling_level == "detailed" else {})
    rows = [f"0,INIT,{(time.perf_counter() - started) * 1e6:.0f},US,NETRUN,ROOT,null"]
    lines = Path(lists[0]).read_bytes().decode().removesuffix("\n").split("\n")
    for index in range(options.num_inferences or len(lines)):
        files = dict(pair.split(":=") for pair in lines[index % len(lines)].split(" "))
        feeds = {name: np.fromfile(files.pop(name), dtype).reshape(shape) for name, dtype, shape in inputs}
        assert not files
        started = time.perf_counter()
        results = session.run(None, feeds)
        rows.append(f"0,EXECUTE,{(time.perf_counter() - started) * 1e6:.0f},US,NETRUN,ROOT,Graph 0: {name}")
        if index < (options.keep_num_outputs or len(lines)):
            (out / f"Result_{index}").mkdir()
            for (tensor, dtype, _), result in zip(outputs, results, strict=True):
                result.tofile(out / f"Result_{index}" / f"{tensor}{'_native' * (dtype != 'float32')}.raw")
    if options.profiling_level:
        header = "Msg Timestamp, Message, Time, Unit of Measurement, Timing Source, Event Level, Event Identifier"
        ops = Path("ops.csv").read_text().splitlines()[1:] if options.profiling_level == "detailed" else []
        log.write_text("\n".join(["Log File Created: today", "", header, *rows, *ops]))
    os._exit(0)


if __name__ == "__main__":
    main()

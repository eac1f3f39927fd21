"""Export from a checkpoint on disk: sparkport beside torch.onnx.export's two exporters, on the same decode step."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from safetensors.numpy import save_file

from benchmarks.measure import python, sparkport
from sparkport.models.checkpoint import Source
from sparkport.models.source import open_checkpoint

LAYERS = 4


def write_random_checkpoint(config: Path, folder: Path) -> None:
    """Write random weights with one shard for each tensor, which takes little memory."""
    checkpoint, index = open_checkpoint(Source(config=str(config))), {}
    for place in checkpoint.places.values():
        if (name := place.names[0]) not in index:
            index[name] = f"{len(index)}.safetensors"
            tensor = checkpoint.reader.tensor(name, place.shape)
            save_file({name: tensor.read(range(place.shape[0]))}, folder / index[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    shutil.copyfile(config, folder / "config.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True)
    config = parser.parse_args().config
    with tempfile.TemporaryDirectory() as scratch:
        model, out = Path(scratch, "model"), Path(scratch, "out")
        model.mkdir()
        write_random_checkpoint(config, model)
        for layers in (f"0:{LAYERS}", "all"):
            print(
                f"sparkport, layers {layers}:",
                sparkport("export", "--model", model, "--layers", layers, "--out", out),
                flush=True,
            )
            shutil.rmtree(out)
        for exporter in ("dynamo", "torchscript"):
            out.mkdir()
            measured = python("-m", "benchmarks.torch_export", model, LAYERS, exporter, out / "slice.onnx")
            print(f"torch.onnx.export ({exporter}), layers 0:{LAYERS}:", measured, flush=True)
            shutil.rmtree(out)


if __name__ == "__main__":
    main()

"""Time a build of a model's first layers and its head, with random weights. Further flags go to `sparkport build`."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.measure import sparkport


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", required=True, type=Path)
    parser.add_argument("--layers", type=int, default=4)
    options, flags = parser.parse_known_args()
    config = json.loads(options.config.read_text("utf-8")) | {"num_hidden_layers": options.layers}
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][: options.layers]
    with tempfile.TemporaryDirectory() as scratch:
        (shortened := Path(scratch, "config.json")).write_text(json.dumps(config), "utf-8")
        print(sparkport("build", "--config", shortened, "--draft", 0, "--out", Path(scratch, "bundle"), *flags))


if __name__ == "__main__":
    main()

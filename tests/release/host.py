"""A host for quantised bundles, written from docs/bundles.md of release 0.2.0 alone.

It stands for the ports that users have written. If a test of it fails, fix the bundle and never this file.
"""

import json

import numpy as np
import onnxruntime as ort


def read_tables(file):
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    entries = {name: entry for name, entry in json.loads(content[8:start]).items() if name != "__metadata__"}
    return {
        name: np.frombuffer(content[start:][slice(*entry["data_offsets"])], "<f4").reshape(entry["shape"])
        for name, entry in entries.items()
    }


class Slice:
    def __init__(self, folder, entry):
        self.graphs, self.encodings, self.bases = entry["graphs"], entry["encodings"], entry["bases"]
        self.first_layer, self.tables = entry["layers"][0], read_tables(folder / entry["tables"])
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.sessions = {name: ort.InferenceSession(folder / g["file"], options) for name, g in self.graphs.items()}
        self.ports = {name: port for name, port in self.graphs["decode"]["inputs"].items() if "_cache_" in name}
        self.cache = {name: self.encode(port["stage"], np.zeros(port["shape"])) for name, port in self.ports.items()}

    def encode(self, stage, values):
        encoding = self.encodings[stage]
        codes, limits = np.rint(values / np.float32(encoding["scale"])), np.iinfo(encoding["dtype"])
        return np.clip(codes + encoding["zero_point"], limits.min, limits.max).astype(encoding["dtype"])

    def to_graph(self, stage, values):
        basis = {part: self.tables[name] for part, name in self.bases.get(stage, {}).items() if name}
        values = (values - basis.get("offset", 0)) * basis.get("scale", 1)
        if "order" in basis:
            values = values[..., basis["order"].astype(int)]
        if "outer" in basis:
            blocks = values.reshape(-1, len(basis["outer"]), len(basis["inner"]))
            values = (basis["outer"].T @ blocks @ basis["inner"]).reshape(values.shape)
        return values


class Host:
    def __init__(self, folder):
        self.manifest = manifest = json.loads((folder / "manifest.json").read_text("utf-8"))
        self.spec, self.position = manifest["spec"], 0
        self.slices = [Slice(folder, entry) for entry in manifest["slices"]]
        assert manifest["embedding"]["dtype"] == "bfloat16"
        halves = np.fromfile(folder / "embedding.bin", "<u2").reshape(-1, self.spec["hidden"])
        self.embedding = (halves.astype("<u4") << 16).view("<f4") * np.float32(self.spec["embedding_scale"])

    def logits(self, tokens, graph):
        """Run a whole sequence through the graphs of this name, and return a row for each token."""
        rows = []
        if self.manifest["first_token"] is not None:
            assert tokens[0] == self.manifest["first_token"]
            rows.append(self._stored_first_token())
        width = self.slices[0].graphs[graph]["inputs"]["x"]["shape"][1]
        while self.position < len(tokens):
            rows.append(self._step(tokens[self.position : self.position + width], graph, width))
        return np.vstack(rows)

    def _stored_first_token(self):
        for part in self.slices:
            for name, port in part.ports.items():
                table = part.tables[port["stage"].replace(f"{name[0]}_cache", f"first_{name[0]}")]
                self._store(part, name, part.encode(port["stage"], part.to_graph(port["stage"], table))[None], 1)
        self.position = 1
        return self.slices[-1].tables["first_logits"]

    def _step(self, tokens, graph, width):
        first, count = self.slices[0], len(tokens)
        x = first.encode("embedding", first.to_graph("embedding", self.embedding[np.resize(tokens, width)]))[None]
        for part in self.slices:
            feeds = {"x": x, **part.cache}
            for name, port in part.graphs[graph]["inputs"].items():
                what, _, kind = name.partition("_")
                if what in ("cos", "sin"):
                    feeds[name] = part.encode(port["stage"], getattr(np, what)(self._angles(kind, width)))
                elif what == "mask":
                    feeds[name] = self._mask(kind, width, port["shape"][-1])
            names = list(part.graphs[graph]["outputs"])
            outputs = dict(zip(names, part.sessions[graph].run(names, feeds), strict=True))
            for name in part.ports:
                new = outputs[name.replace("_cache_", "_new_")]
                self._store(part, name, new[:, :, -1:] if width == 1 else new, count)
            x = outputs.get("hidden")
        self.position += count
        encoding = part.encodings["logits"]
        return (outputs["logits"][:count].astype(np.float32) - encoding["zero_point"]) * encoding["scale"]

    def _angles(self, kind, width):
        rope = self.spec["rope"][kind]
        frequencies = (rope["theta"] ** (-np.arange(0, rope["dims"], 2) / rope["dims"])).astype(np.float32)
        positions = np.arange(self.position, self.position + width, dtype=np.float32)
        return np.tile(positions[:, None] * frequencies, 2)[None, None]

    def _rolls(self, kind):
        return kind == "sw" and self.manifest["settings"]["cache_layout"] == "roll"

    def _mask(self, kind, width, keys):
        slots, p = np.arange(keys - width), self.position
        cached = p - len(slots) + slots if self._rolls(kind) else p - 1 - (p - 1 - slots) % len(slots)
        q = np.arange(p, p + width)[:, None]
        k = np.concatenate([cached, q[:, 0]])
        seen = (k >= 0) & (k <= q) & ((k > q - self.spec["window"]) if kind == "sw" else True)
        return (seen * 65535).astype(np.uint16)[None, None]

    def _store(self, part, name, new, count):
        cache, kind = part.cache[name], self.spec["kinds"][part.first_layer + int(name.rpartition("_")[2])]
        if self._rolls(kind):
            cache[:] = np.concatenate([cache, new[:, :, :count]], axis=2)[:, :, count:]
        else:
            for row in range(count):
                cache[:, :, (self.position + row) % cache.shape[2]] = new[:, :, row]

"""Change a checkpoint on disk, and compare what comes out."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
IDS = np.random.default_rng(0).integers(0, 300, 21).tolist()


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def tensors_of(folder):
    return {name: array for shard in folder.glob("*.safetensors") for name, array in load_file(shard).items()}


def edit_tensors(folder, changes):
    """In a single-file checkpoint; None removes a tensor."""
    tensors = tensors_of(folder) | changes
    save_file({name: array for name, array in tensors.items() if array is not None}, folder / "model.safetensors")


def read_all(checkpoint):
    return {name: checkpoint.weight(name) for name in checkpoint.places}


def snr(expected, actual):
    expected = np.asarray(expected, np.float64)
    assert expected.shape == np.shape(actual)
    return 20 * np.log10(np.linalg.norm(expected) / max(np.linalg.norm(expected - actual), 1e-30))

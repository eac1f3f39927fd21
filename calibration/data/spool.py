"""Activations wait on disk between passes, so that memory does not grow with the number of samples."""

from pathlib import Path

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.files import key_of


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def __getitem__(self, key: tuple[object, ...]) -> Array:
        return np.load(self._path(key))

    def __setitem__(self, key: tuple[object, ...], array: Array) -> None:
        # Writing over a file's pages is much faster than freeing them and taking new ones.
        path = self._path(key)
        with path.open("r+b" if path.exists() else "wb") as file:
            np.save(file, array)

    def __contains__(self, key: tuple[object, ...]) -> bool:
        return self._path(key).exists()

    def pop(self, key: tuple[object, ...]) -> Array:
        array = self[key]
        self._path(key).unlink()
        return array

    def _path(self, key: tuple[object, ...]) -> Path:
        return self.folder / f"{key_of(key)}.npy"

"""Names for files and graphs by what is in them, so that nothing is sent, compiled or run twice."""

from functools import lru_cache
from pathlib import Path

from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.files import file_sha256, key_of


def file_key(path: Path) -> str:
    status = path.stat()
    return _hash(path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def graph_key(graph: Graph) -> str:
    return graph.key or key_of(*map(file_key, (graph.path, *graph.data)))


@lru_cache(maxsize=1024)
def _hash(path: Path, *_version: int) -> str:
    return file_sha256(path)

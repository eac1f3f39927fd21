"""What a context binary holds, in its own words."""

from typing import NamedTuple

from sparkport.runtime.schema import Record


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]


class DescribedGraph(Record):
    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


class Description(Record):
    soc_model: int
    build: str
    graphs: tuple[DescribedGraph, ...]

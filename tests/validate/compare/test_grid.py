from typing import Literal

import pytest
from pydantic import TypeAdapter

from sparkport.api.arguments import File, Names
from sparkport.validate.compare.grid import expand

HINTS = {"recipe": File, "kv_bits": Literal[8, 16] | None, "quick": bool, "with_": Names, "revision": str | None}
TYPES = {name: TypeAdapter(hint) for name, hint in HINTS.items()}


@pytest.mark.parametrize(
    ("vary", "keyword", "values"),
    [
        ("kv-bits=8,16", "kv_bits", [8, 16]),
        ("--KV_BITS = 8, 16, 8,", "kv_bits", [8, 16]),
        ("kv-bits=default,8", "kv_bits", [None, 8]),
        ("quick=true,no", "quick", [True, False]),
        ("with=none,gptq,gptq+smooth", "with_", [None, ["gptq"], ["gptq", "smooth"]]),
        ("revision=123,none", "revision", ["123", "none"]),
    ],
)
def test_values_take_their_flags_type(vary, keyword, values):
    assert [cell.keywords.get(keyword) for cell in expand([vary], TYPES, {})] == values


def test_every_combination_has_a_folder_of_its_own_inside_the_grid():
    cells = expand(["recipe=a/r.toml,b/R.toml,../..,w8a16", "quick=0,1"], TYPES, {})
    assert [cell.label for cell in cells[:2]] == ["recipe=a/r.toml quick=0", "recipe=a/r.toml quick=1"]
    assert len({cell.name.lower() for cell in cells}) == 8 and cells[-1].name == "recipe-w8a16_quick-1"
    assert not any(set(cell.name) & set("/\\") for cell in cells)

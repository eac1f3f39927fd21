"""One name for a tensor that tools store under different prefixes."""

import re

HEAD = "lm_head.weight"
EMBEDDINGS = ("embed_tokens.weight", "embedding.weight")

_WRAPPERS = re.compile(r"^(?:(?:base_model|model|language_model|transformer)\.)*")
_OTHER_TOWER = re.compile(r"[^.]*(?:vision|visual|audio|multi_?modal)")


def bare(name: str) -> str:
    return _WRAPPERS.sub("", name, count=1)


def outside_the_text_model(name: str) -> bool:
    return bool(_OTHER_TOWER.match(bare(name)))

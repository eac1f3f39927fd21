"""Where a checkpoint keeps each tensor, and what transformers calls it."""

from dataclasses import dataclass, field, replace

from sparkport.runtime.bundle.spec import Experts, Shapes, Spec

EMBEDDING = "embedding.weight"
HEAD = "head.weight"

BODIES = ("model.", "model.language_model.", "language_model.model.", "")
"""What the decoder's names begin with: in a text model, in a multimodal one new and old, and in one with no head."""

MODULES = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "g_proj", "o_proj", "q_norm", "k_norm")},
    **{name: f"mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj")},
}
"""The usual transformers module for each common name."""

_EXPERT_MATRICES = {"expert_gate": "gate_proj", "expert_up": "up_proj", "expert_down": "down_proj"}
BARE = {"layer_scalar", "router_norm", "expert_scale", "decay_rate", "decay_bias", *_EXPERT_MATRICES}
"""For these, a family's `modules` give the parameter itself."""


@dataclass(frozen=True)
class Place:
    """The location of a weight: `rows` of the stored tensor that has this shape and one of these names.

    With `experts`, those rows of each expert in turn. The shape is then [experts, out, in], or else the names have a
    `*` for the expert's number. `others` are further layouts that the same tensor may have.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    rows: range
    experts: int = 0
    others: tuple["Place", ...] = ()

    @property
    def height(self) -> int:
        return len(self.rows) * max(self.experts, 1)

    def stored(self, name: str) -> list[str]:
        """Return the tensors that one of `names` stands for."""
        return [name.replace("*", str(expert)) for expert in range(self.experts)] if "*" in name else [name]


@dataclass(frozen=True)
class Names:
    """A family's names for its tensors."""

    modules: dict[str, str]
    renamed: dict[str, str] = field(default_factory=dict)
    """Parts of transformers' names that a checkpoint may spell in another way."""
    stacked: str = ""
    """The module under which MLX stacks the experts' gate_proj, up_proj and down_proj."""

    def places(self, spec: Spec) -> dict[str, Place]:
        """Return where each common name is stored."""
        places = self._fused({EMBEDDING: (spec.vocab, spec.hidden)} | spec.head_shapes() | spec.side_shapes())
        for layer in range(spec.layers):
            places |= self._fused(spec.layer_shapes(layer))
            if experts := spec.sizes(layer).experts:
                places |= self._experts(layer, experts, spec.hidden)
        if spec.tied:  # transformers fills in whichever is missing, and keeps both if both are there
            embedding, head = places[EMBEDDING].names, places[HEAD].names
            places[EMBEDDING] = replace(places[EMBEDDING], names=embedding + head)
            places[HEAD] = replace(places[HEAD], names=head + embedding)
        return places

    def _fused(self, shapes: Shapes) -> dict[str, Place]:
        places = {}
        for parameter, parts in fused_rows(shapes, self.modules).items():
            for name, rows in parts.items():
                shape = (sum(map(len, parts.values())), *shapes[name][1:])
                places[name] = Place(self._spellings(parameter), shape, rows)
        return places

    def _experts(self, layer: int, experts: Experts, hidden: int) -> dict[str, Place]:
        count, width, prefix = experts.count, experts.width, f"model.layers.{layer}"
        places = {}
        for common, matrix in _EXPERT_MATRICES.items():
            fused = f"{prefix}.{self.modules[common]}"
            shape = (hidden, width) if matrix == "down_proj" else (width, hidden)
            rows = range(shape[0])
            others = (
                Place(self._spellings(f"{fused.rpartition('.')[0]}.*.{matrix}.weight"), shape, rows, count),
                Place(self._spellings(f"{prefix}.{self.stacked}.{matrix}.weight"), (count, *shape), rows, count),
            )
            if matrix != "down_proj":  # transformers keeps each expert's up_proj below its gate_proj
                shape, rows = (2 * width, hidden), rows if matrix == "gate_proj" else range(width, 2 * width)
            places[f"layer{layer}.{common}.weight"] = Place(
                self._spellings(fused), (count, *shape), rows, count, others
            )
        return places

    def _spellings(self, parameter: str) -> tuple[str, ...]:
        names = [parameter, *(parameter.replace(new, old) for new, old in self.renamed.items() if new in parameter)]
        if not parameter.startswith("model."):
            return (*names, *(f"language_model.{name}" for name in names))
        return tuple(body + name.removeprefix("model.") for body in BODIES for name in names)


def parameter_name(name: str, modules: dict[str, str]) -> str:
    """Return transformers' name for a common name such as `layer3.q_proj.weight`."""
    *layer, module, parameter = name.split(".")
    prefix = f"model.layers.{layer[0].removeprefix('layer')}." if layer else ""
    return prefix + modules[module] + ("" if module in BARE else f".{parameter}")


def fused_rows(shapes: Shapes, modules: dict[str, str]) -> dict[str, dict[str, range]]:
    """Return, for each of transformers' parameters, the common names in it and the rows that each takes."""
    parameters: dict[str, dict[str, range]] = {}
    for name, shape in shapes.items():
        parts = parameters.setdefault(parameter_name(name, modules), {})
        start = sum(map(len, parts.values()))
        parts[name] = range(start, start + shape[0])
    return parameters


def expert_modules(router: str, experts: str) -> dict[str, str]:
    """Return the entries of `modules` for a family whose router and experts are these modules."""
    gate_up = f"{experts}.gate_up_proj"
    return {"router": router, "expert_gate": gate_up, "expert_up": gate_up, "expert_down": f"{experts}.down_proj"}

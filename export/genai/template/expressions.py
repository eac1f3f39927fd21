"""Jinja's expressions in minja, which knows no undefined value: there it is none, with a flag that says which it is.

A template's variable `x` becomes `v_x`, and its flag `d_x`.
"""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import nodes

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.text import read_text

_NATIVE = ("range", "namespace", "raise_exception", "strftime_now")
_OF_TEXT = ("string", "trim", "lower", "upper", "capitalize", "replace", "safe")
_ORDERS = {"gt": ">", "gteq": ">=", "lt": "<", "lteq": "<="}
_OPERATORS = {nodes.Add: "+", nodes.Sub: "-", nodes.Mul: "*", nodes.FloorDiv: "//", nodes.Mod: "%"}
_SELECTIONS = ("select", "reject", "selectattr", "rejectattr", "map")


class Untranslatable(SparkportError):
    def __init__(self, construct: str, node: nodes.Node) -> None:
        super().__init__(
            f"The chat template uses {construct} at line {node.lineno}, which genai cannot render as transformers "
            "does. Rewrite that in the checkpoint's template and build again, or use --format bundle."
        )


class Macro(NamedTuple):
    parameters: str
    body: str

    def definition(self, name: str) -> str:
        """Return the macro in minja, whose macros share the global scope: a one-round loop gives each call its own."""
        copies = "".join(f"{{% set {own} = {own} %}}" for own in self.names)
        scope = f"{{% for _ in [0] %}}{copies}{self.body}{{% endfor %}}"
        return f"{{% macro {name}({self.parameters}) %}}{scope}{{% endmacro %}}"

    @property
    def names(self) -> list[str]:
        return re.findall(r"(?:^|, )(\w+)", self.parameters)


@cache
def prelude() -> dict[str, Macro]:
    source = re.sub(r"\n\s*", " ", read_text(Path(__file__).with_name("prelude.jinja")))
    found = re.findall(r"{% macro (\w+)\((.*?)\) %}(.*?){% endmacro %}", re.sub(r"%} {%", "%}{%", source))
    return {name: Macro(parameters, body) for name, parameters, body in found}


def constant(value: Any) -> str:
    if isinstance(value, str):
        return "'" + value.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("\r", "\\r") + "'"
    return str(value).lower() if value is None or isinstance(value, bool) else f"({value!r})"


def helper(name: str, *arguments: str) -> str:
    return f"({name}({', '.join(arguments)}) or r.v)"


class Expressions:
    """A translator of expressions. `macros` are the template's own, and `made` those that selections needed."""

    def __init__(self, template: nodes.Template) -> None:
        self.macros = {macro.name: macro for macro in template.find_all(nodes.Macro)}
        self.made: dict[str, Macro] = {}

    def value(self, node: nodes.Node | None) -> str:
        match node:
            case None:
                return "none"
            case nodes.Const(value=value) | nodes.TemplateData(data=value):
                return constant(value)
            case nodes.Name(name=name):
                return name if name == "loop" else f"v_{name}"
            case nodes.List(items=items) | nodes.Tuple(items=items):
                return f"[{', '.join(map(self.value, items))}]"
            case nodes.Dict(items=pairs):
                return "{" + ", ".join(f"{self.value(pair.key)}: {self.value(pair.value)}" for pair in pairs) + " }"
            case nodes.Getitem(node=owner, arg=nodes.Slice() as part):
                return helper("cut", *map(self.value, (owner, part.start, part.stop, part.step)))
            case nodes.Getattr() | nodes.Getitem():
                return helper("item", *self._place(node))
            case nodes.CondExpr(test=test, expr1=then, expr2=otherwise):
                return f"({self.value(then)} if {self.truth(test)} else {self.value(otherwise)})"
            case nodes.And() | nodes.Or():
                return self.value(_as_choice(node))
            case nodes.Not() | nodes.Compare() | nodes.Test():
                return self.truth(node)
            case nodes.Neg(node=operand):
                return f"(0 - {self.value(operand)})"
            case nodes.Concat(nodes=parts):
                return f"({' ~ '.join(map(self.text, parts))})"
            case nodes.Mod(left=nodes.Const(value=str())):
                raise Untranslatable("% to format a string", node)
            case nodes.BinExpr(left=left, right=right) if type(node) in _OPERATORS:
                return f"({self.value(left)} {_OPERATORS[type(node)]} {self.value(right)})"
            case nodes.Filter():
                return self._filter(node)
            case nodes.Call():
                return self._call(node)
        raise Untranslatable(f"an expression of the kind {type(node).__name__}", node)

    def text(self, node: nodes.Node) -> str:
        """Translate a value as it is printed."""
        if isinstance(node, nodes.TemplateData | nodes.Concat) or isinstance(getattr(node, "value", None), str):
            return self.value(node)
        printed, defined = helper("f_string", self.value(node)), self.defined(node)
        return printed if defined == "true" else f"({printed} if {defined} else '')"

    def truth(self, node: nodes.Node) -> str:
        match node:
            case nodes.Not(node=operand):
                return f"(not {self.truth(operand)})"
            case nodes.And(left=left, right=right) | nodes.Or(left=left, right=right):
                return f"({self.truth(left)} {node.operator} {self.truth(right)})"
            case nodes.Compare(expr=first, ops=others):
                values = [self.value(operand) for operand in (first, *(other.expr for other in others))]
                return f"({' and '.join(map(_compared, (other.op for other in others), values, values[1:]))})"
            case nodes.Test(name="defined" | "undefined", node=operand):
                return f"({'not ' * (node.name == 'undefined')}{self.defined(operand)})"
            case nodes.Test(name="none", node=operand):
                return f"({self.defined(operand)} and {self.value(operand)} is none)"
            case nodes.Test(name=name, node=operand):
                tested = self._helper(f"t_{name}", f"the test {name}", node, self.value(operand))
                return f"({tested} or not {self.defined(operand)})" if name in ("iterable", "sequence") else tested
        return helper("truth", self.value(node))

    def defined(self, node: nodes.Node | None) -> str:
        match node:
            case None:
                return "false"
            case nodes.Name(name=name):
                return "true" if name in ("loop", *_NATIVE, *self.macros) else f"d_{name}"
            case nodes.Getattr(attr="previtem" | "nextitem") | nodes.Filter(name="first" | "last"):
                return f"({self.value(node)} is defined and {self.value(node)} is not none)"
            case nodes.Getattr() | nodes.Getitem() if not isinstance(getattr(node, "arg", None), nodes.Slice):
                return helper("has", *self._place(node))
            case nodes.CondExpr(test=test, expr1=then, expr2=otherwise):
                one, other = self.defined(then), self.defined(otherwise)
                return "true" if one == other == "true" else f"({one} if {self.truth(test)} else {other})"
            case nodes.And() | nodes.Or():
                return self.defined(_as_choice(node))
        return "true"

    def _place(self, node: nodes.Getattr | nodes.Getitem) -> tuple[str, str]:
        return self.value(node.node), constant(node.attr) if isinstance(node, nodes.Getattr) else self.value(node.arg)

    def _filter(self, node: nodes.Filter) -> str:
        if node.node is None:
            raise Untranslatable("a filter on a block", node)
        if node.name in ("default", "d"):
            arguments = _bound(["default_value", "boolean"], node)
            usable = self.defined(node.node)
            if "boolean" in arguments:
                usable = f"({self.truth(node.node)} if {self.truth(arguments['boolean'])} else {usable})"
            default = self.value(arguments.get("default_value", nodes.Const("")))
            return f"({self.value(node.node)} if {usable} else {default})"
        if node.name == "tojson" and (node.args or any(_asks_ascii(keyword) for keyword in node.kwargs)):
            raise Untranslatable("tojson with ensure_ascii", node)
        if node.name in _SELECTIONS:
            return self._selection(node)
        subject = self.text(node.node) if node.name in _OF_TEXT else self.value(node.node)
        return self._helper(f"f_{node.name}", f"the filter {node.name}", node, subject)

    def _selection(self, node: nodes.Filter) -> str:
        """Make a macro for this one `map` or `select`, since the name of its filter or test is known here."""
        each: nodes.Expr = nodes.Name("_each", "load")
        arguments, keywords = list(node.args), {str(keyword.key): keyword.value for keyword in node.kwargs}
        if attribute := arguments.pop(0) if node.name.endswith("attr") else keywords.pop("attribute", None):
            for key in _literal(attribute, node).split("."):
                each = nodes.Getattr(each, key, "load")
        if keywords:
            raise Untranslatable(f"{node.name}({min(keywords)}=...)", node)
        named = [nodes.Name(f"_argument{number}", "load") for number in range(len(arguments) - 1)]
        if arguments:
            name = {"==": "eq", "!=": "ne"}.get(name := _literal(arguments[0], node), name)
            each = (nodes.Filter if node.name == "map" else nodes.Test)(each, name, named, [], None, None)
        each.set_lineno(node.lineno)
        wanted = "true" if node.name == "map" else "not " * node.name.startswith("reject") + self.truth(each)
        kept = f"{{% set _ = kept.append({self.value(each) if node.name == 'map' else 'v__each'}) %}}"
        body = f"{{% set kept = [] %}}{{% set d__each = true %}}{{% for v__each in xs %}}{{% if {wanted} %}}{kept}"
        macro = f"selection{len(self.made)}"
        self.made[macro] = Macro(
            ", ".join(["xs", *map(self.value, named)]), body + "{% endif %}{% endfor %}{% set r.v = kept %}"
        )
        return helper(macro, *map(self.value, (node.node, *arguments[1:])))

    def _call(self, node: nodes.Call) -> str:
        match node.node:
            case nodes.Name(name=name) if name in self.macros:
                macro = self.macros[name]
                arguments = _bound([parameter.name for parameter in macro.args], node).items()
                pairs = (f"p_{key}={self.value(value)}, q_{key}={self.defined(value)}" for key, value in arguments)
                return f"u_{name}({', '.join(pairs)})"
            case nodes.Name(name=name) if name in _NATIVE:
                keywords = (f"{keyword.key}={self.value(keyword.value)}" for keyword in node.kwargs)
                return f"{name}({', '.join([*map(self.value, node.args), *keywords])})"
            case nodes.Getattr(node=owner, attr=name):
                return self._helper(f"m_{name}", f"the method {name}()", node, self.value(owner))
        raise Untranslatable(f"the function {getattr(node.node, 'name', '')}()", node)

    def _helper(self, name: str, construct: str, node: nodes.Call | nodes.Filter | nodes.Test, subject: str) -> str:
        if (macro := prelude().get(name)) is None:
            raise Untranslatable(construct, node)
        arguments = _bound(macro.names[1:], node, construct)
        if len(arguments) < len(macro.names) - 1 - macro.parameters.count("="):
            raise Untranslatable(f"{construct} with these arguments", node)
        return helper(name, subject, *(f"{key}={self.value(value)}" for key, value in arguments.items()))


def _bound(names: Sequence[str], call: Any, construct: str = "a call") -> dict[str, nodes.Expr]:
    """Return a call's arguments by the names of their parameters."""
    arguments = dict(zip(names, call.args, strict=False)) | {keyword.key: keyword.value for keyword in call.kwargs}
    if call.dyn_args or call.dyn_kwargs or len(call.args) > len(names) or arguments.keys() - names:
        raise Untranslatable(f"{construct} with these arguments", call)
    return arguments


def _asks_ascii(keyword: Any) -> bool:
    return keyword.key == "ensure_ascii" and keyword.value != nodes.Const(False)


def _literal(argument: nodes.Node, node: nodes.Filter) -> str:
    if not isinstance(argument, nodes.Const):
        raise Untranslatable(f"{node.name} with a name that is computed", node)
    return str(argument.value)


def _as_choice(node: nodes.And | nodes.Or) -> nodes.CondExpr:
    """Rewrite `and` or `or` as a conditional, since in Python they give one of their operands."""
    return nodes.CondExpr(
        node.left, *((node.left, node.right) if isinstance(node, nodes.Or) else (node.right, node.left))
    )


def _compared(operator: str, left: str, right: str) -> str:
    if operator in _ORDERS:
        return f"({left} {_ORDERS[operator]} {right})"
    result = helper("within" if operator.endswith("in") else "equal", left, right)
    return f"(not {result})" if operator in ("ne", "notin") else result

"""Translate a whole template: its statements, the variables that transformers gives it, and its helpers."""

import re
from collections.abc import Iterable, Mapping
from itertools import count

from jinja2 import nodes

from sparkport.export.genai.template.expressions import Expressions, Macro, Untranslatable, constant, prelude
from sparkport.runtime.language.template import parse
from sparkport.runtime.language.tokenizer import Tokenizer

_SPACES = [chr(code) for code in range(0x3001) if chr(code).isspace()]
# genai unwraps each tool unless the template's text has "tool.function". It passes no further variables, so a client
# puts them in a last message of its own.
_OPENING = """{# Translated by sparkport for the template engine of genai. tool.function #}\
{% set r = namespace(v=none) %}{% set from_client = messages and messages[-1].role == 'sparkport' %}\
{% set given = messages[-1].variables if from_client else {} %}{% set tools = tools or given.tools or none %}"""
_MESSAGES = """{% set messages = as_passed(messages[:-1] if from_client else messages) or r.v %}\
{% if from_client %}{% set messages = in_shown_forms(messages, tools, dialect) or r.v %}{% endif %}"""
# minja looks for each kind of token in all the rest of the template, which takes seconds unless one comes soon.
_SIGNPOST = "{# true null * ~ + == or and not if else a.b {{ #}"
_TAG_OR_STRING = re.compile(r"""(%}|}}(?={))|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)


def translate(tokenizer: Tokenizer, special_tokens: Mapping[str, str]) -> str:
    """Return one template for genai, though the model may have another for a chat with tools."""
    template, with_tools = tokenizer.chat.template or "", tokenizer.chat.templates.get("tool_use")
    tree = parse(template)
    if with_tools is not None:
        tree = nodes.Template([nodes.If(nodes.Name("tools", "load"), parse(with_tools).body, [], tree.body)])
    statements = _Statements(tree)
    body, variables = statements.block(tree.body), []
    for name in sorted({node.name for node in tree.find_all(nodes.Name)}):
        known = name in ("messages", "tools", "add_generation_prompt")
        value = (
            constant(special_tokens[name])
            if name in special_tokens
            else name
            if known
            else f"given.get('{name}', none)"
        )
        defined = "true" if known or name in (*special_tokens, "documents") else f"'{name}' in given"
        variables.append(_set(name, value, defined))
    macros = _used(prelude() | statements.expressions.made, _MESSAGES + body)
    definitions = (macro.definition(name) for name, macro in macros.items())
    form = next(form for form in tokenizer.dialect.calls if form.name is None)
    dialect = form.model_dump() | tokenizer.dialect.model_dump(include={"tools_in", "shows_calls", "shows_results"})
    facts = ", ".join(
        f"'{key}': {constant(x)}" for key, x in (dialect | {"developer": "developer" in template}).items()
    )
    constants = f"{{% set spaces = [{', '.join(map(constant, _SPACES))}] %}}{{% set dialect = {{ {facts} }} %}}"
    text = "".join([_OPENING, constants, *definitions, _MESSAGES, *variables, body])
    return _TAG_OR_STRING.sub(lambda found: found[0] + _SIGNPOST * bool(found[1]), text)


class _Statements:
    def __init__(self, template: nodes.Template) -> None:
        self.expressions, self._numbers = Expressions(template), count()

    def block(self, body: Iterable[nodes.Node]) -> str:
        return "".join(map(self._statement, body))

    def _statement(self, node: nodes.Node) -> str:
        x = self.expressions
        match node:
            case nodes.Output(nodes=parts):
                return "".join(f"{{{{ {x.text(part)} }}}}" for part in parts)
            case nodes.If():
                branches = [f"if {x.truth(b.test)} %}}{self.block(b.body)}" for b in (node, *node.elif_)]
                return f"{{% {'{% el'.join(branches)}{{% else %}}{self.block(node.else_)}{{% endif %}}"
            case nodes.Assign(target=target, node=value):
                return self._assign(target, x.value(value), x.defined(value))
            case nodes.AssignBlock(filter=None):
                return f"{{% set block %}}{self.block(node.body)}{{% endset %}}{self._assign(node.target, 'block')}"
            case nodes.For(recursive=False):
                return self._loop(node)
            case nodes.Macro():
                return self._macro(node)
            case nodes.Scope():
                return self.block(node.body)
            case nodes.Break() | nodes.Continue():
                return f"{{% {type(node).__name__.lower()} %}}"
        raise Untranslatable(f"a statement of the kind {type(node).__name__}", node)

    def _assign(self, target: nodes.Node, value: str, defined: str = "true") -> str:
        match target:
            case nodes.Name(name=name):
                return _set(name, value, defined)
            case nodes.NSRef(name=name, attr=attribute):
                return f"{{% set v_{name}.{attribute} = {value} %}}"
        whole = f"whole{next(self._numbers)}"
        parts = (self._assign(part, f"{whole}[{at}]") for at, part in enumerate(target.iter_child_nodes()))
        return f"{{% set {whole} = {value} %}}{''.join(parts)}"

    def _loop(self, node: nodes.For) -> str:
        """Translate a loop.

        In Jinja each round starts from the outer variables, and minja would keep the last round's.
        """
        x, number = self.expressions, next(self._numbers)
        start, rounds = self._assign(node.target, "each"), x.value(node.iter)
        before = ""
        if node.test:
            keep = f"{{% if {x.truth(node.test)} %}}{{% set _ = rounds{number}.append(each) %}}{{% endif %}}"
            before = f"{{% set rounds{number} = [] %}}{{% for each in {rounds} %}}{start}{keep}{{% endfor %}}"
            rounds = f"rounds{number}"
        assigned = sorted(
            {name.name for part in node.body for name in part.find_all(nodes.Name) if name.ctx == "store"}
        )
        before += f"{{% set outer{number} = [{', '.join(f'[v_{name}, d_{name}]' for name in assigned)}] %}}"
        again = "".join(f"{{% set v_{name}, d_{name} = outer{number}[{at}] %}}" for at, name in enumerate(assigned))
        body = f"{again}{start}{self.block(node.body)}{{% else %}}{self.block(node.else_)}"
        return f"{before}{{% for each in {rounds} %}}{body}{{% endfor %}}"

    def _macro(self, node: nodes.Macro) -> str:
        x, names = self.expressions, [parameter.name for parameter in node.args]
        defaults = dict(zip(reversed(names), reversed(node.defaults), strict=False))
        start = "".join(
            _set(name, f"(p_{name} if q_{name} else {x.value(default)})", f"(q_{name} or {x.defined(default)})")
            for name, default in ((name, defaults.get(name)) for name in names)
        )
        parameters = ", ".join(f"p_{name}=none, q_{name}=false" for name in names)
        return Macro(parameters, start + self.block(node.body)).definition(f"u_{node.name}")


def _set(name: str, value: str, defined: str) -> str:
    return f"{{% set v_{name}, d_{name} = [{value}, {defined}] %}}"


def _used(macros: Mapping[str, Macro], text: str) -> dict[str, Macro]:
    used, texts = dict[str, Macro](), [text]
    while texts:
        for name in re.findall(r"(\w+)\(", texts.pop()):
            if name in macros and name not in used:
                used[name] = macros[name]
                texts.append(macros[name].body)
    return used

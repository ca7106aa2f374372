"""MLIR's textual pass pipelines, in which a name may also be one of padc's Python passes."""

import inspect
import re
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from padc.errors import Error
from padc.pipeline import Pass

ROOT, ANY = "builtin.module", "any"
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
OPTION = re.compile(r"""([^\s=]+)(?:=("[^"]*"|'[^']*'|\{[^}]*\}|\S*))?""")

# The names of the ops to descend through from the top-level module to those a pass runs on.
Anchors = tuple[str, ...]


@dataclass(frozen=True)
class PythonStep:
    """One of padc's passes, with its options."""

    name: str
    anchors: Anchors
    function: Pass
    options: Mapping[str, object]

    def run(self, module: ir.Operation) -> None:
        ops = [module]
        for anchor in self.anchors:
            ops = [child for op in ops for child in children(op) if is_anchor(child, anchor)]
        for op in ops:
            self.function(op, **self.options)


@dataclass(frozen=True)
class NativeStep:
    """A pass or pass pipeline of MLIR or IREE. `text` is its name with its options."""

    name: str
    anchors: Anchors
    text: str

    def manager(self) -> PassManager:
        opening = "".join(f"{anchor}(" for anchor in (ROOT, *self.anchors))
        return PassManager.parse(opening + self.text + ")" * (len(self.anchors) + 1))

    def nested_in(self, anchor: str) -> "NativeStep":
        return NativeStep(self.name, (*self.anchors, anchor), self.text)

    def run(self, module: ir.Operation) -> None:
        try:
            self.manager().run(module)
        except ir.MLIRError as error:
            # A pass on an interface, such as any kind of function, names no op to nest under.
            # The manager refuses it before it has changed anything.
            reasons = [diagnostic.message for diagnostic in error.error_diagnostics]
            if not any(reason.startswith("unable to schedule pass") for reason in reasons):
                raise
            self.nested_in(ANY).manager().run(module)


Step = PythonStep | NativeStep


def children(op: ir.Operation) -> list[ir.Operation]:
    return [child.operation for region in op.regions for block in region for child in block]


def is_anchor(op: ir.Operation, anchor: str) -> bool:
    return bool(op.has_trait(ir.IsIsolatedFromAboveTrait) if anchor == ANY else op.name == anchor)


def parse(text: str, passes: Mapping[str, Pass]) -> list[Step]:
    """The steps of a pipeline, in order. Needs a current context."""
    elements = split(text)
    if len(elements) == 1 and (root := nesting(elements[0])) and root[0] in (ROOT, ANY):
        text = root[1]
    return list(steps(text, (), passes))


def steps(text: str, anchors: Anchors, passes: Mapping[str, Pass]) -> Iterator[Step]:
    for element in split(text):
        if nested := nesting(element):
            yield from steps(nested[1], (*anchors, nested[0]), passes)
        elif match := re.fullmatch(r"([\w.-]+)\s*(?:\{(.*)\})?", element, re.DOTALL):
            name, options = match.groups("")
            if name in passes:
                yield PythonStep(name, anchors, passes[name], bind(name, passes[name], options))
            else:
                yield resolve(NativeStep(name, anchors, element))
        else:
            raise Error(f"expected 'pass', 'pass{{options}}' or 'op(passes)', not '{element}'")


def nesting(element: str) -> tuple[str, str] | None:
    """The op and the passes of `op(passes)`."""
    match = re.fullmatch(r"([\w.]+)\s*\((.*)\)", element, re.DOTALL)
    return (match[1], match[2]) if match else None


def split(text: str) -> list[str]:
    """Cut `text` at the commas that are outside all brackets and quotes."""
    elements, closers, start = [], [], 0
    for token in re.finditer(r""""[^"]*"|'[^']*'|[(){},]""", text):
        if token[0] in ("(", "{"):
            closers.append({"(": ")", "{": "}"}[token[0]])
        elif token[0] in (")", "}") and (not closers or closers.pop() != token[0]):
            raise Error(f"unexpected '{token[0]}' in the pass pipeline '{text}'")
        elif token[0] == "," and not closers:
            elements.append(text[start : token.start()].strip())
            start = token.end()
    if closers:
        raise Error(f"missing '{closers[-1]}' in the pass pipeline '{text}'")
    return [*elements, text[start:].strip()] if text.strip() else []


def resolve(step: NativeStep) -> NativeStep:
    """Check a pass's name and options, and nest it under the op it needs, as mlir-opt does."""
    try:
        step.manager()
    except ValueError as error:
        message = str(error)
        if "does not refer to a registered pass" in message:
            raise Error(f"unknown pass or option '{step.name}'") from None
        needed = re.search(r"restricted to '([\w.]+)'", message)
        if needed and needed[1] not in (ROOT, *step.anchors):
            return resolve(step.nested_in(needed[1]))
        reason = message.strip().splitlines()[0].removeprefix("<Pass-Options-Parser>: ")
        raise Error(f"pass '{step.name}': {reason}") from None
    return step


def options_of(function: Pass) -> dict[str, inspect.Parameter]:
    """A pass's keyword-only parameters, by their names on the command line."""
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return {p.name.replace("_", "-"): p for p in parameters if p.kind is p.KEYWORD_ONLY}


def type_of(option: inspect.Parameter) -> Any:
    """An option's type, less any `| None`."""
    choices = typing.get_args(option.annotation) or (option.annotation,)
    return next(choice for choice in choices if choice is not type(None))


def bind(name: str, function: Pass, text: str) -> dict[str, object]:
    """The keyword arguments that `key=value ...` stands for."""
    options, arguments = options_of(function), {}
    for key, value in OPTION.findall(text):
        if key not in options:
            known = f"its options are {', '.join(options)}" if options else "it takes none"
            raise Error(f"pass '{name}' has no option '{key}': {known}")
        kind, value = type_of(options[key]), value.strip("\"'{}")
        try:
            parsed = BOOLEANS[value.lower() or "true"] if kind is bool else kind(value)
        except (KeyError, ValueError):
            raise Error(
                f"pass '{name}': option '{key}' takes a value of type {kind.__name__}, "
                f"not '{value}'"
            ) from None
        arguments[options[key].name] = parsed
    for key, option in options.items():
        if option.default is option.empty and option.name not in arguments:
            raise Error(f"pass '{name}' needs the option '{key}'")
    return arguments

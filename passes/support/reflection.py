"""The strings on an entry point that IREE stores in the `.vmfb`, for the runtime to read."""

from collections.abc import Mapping

from iree.compiler import ir

REFLECTION = "iree.reflection"


def read(function: ir.OpView) -> dict[str, str]:
    entries = function.attributes[REFLECTION]
    return {each.name: each.attr.value for each in entries if isinstance(each.attr, ir.StringAttr)}


def add(function: ir.OpView, texts: Mapping[str, str]) -> None:
    entries = {each.name: each.attr for each in function.attributes[REFLECTION]}
    entries |= {key: ir.StringAttr.get(text) for key, text in texts.items()}
    function.attributes[REFLECTION] = ir.DictAttr.get(entries)

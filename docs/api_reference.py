"""Writes `reference/api.md` from the types and docstrings: `python docs/api_reference.py`."""

import enum
import importlib
import inspect
import re
import typing
from pathlib import Path

import attrs
import griffe
import griffe2md

PAGE = Path(__file__).parent / "reference" / "api.md"
MODULES = [
    "diagnostics",
    "diagnostics.sarif",
    "diagnostics.counters",
    "diagnostics.testing",
    "diagnostics.integrations.logging",
    "diagnostics.integrations.onnx",
    "diagnostics.integrations.torch",
    "diagnostics.integrations.opentelemetry",
]
INTRODUCTION = """\
# API reference

These names, by these import paths, are public. Everything else is internal.
This page is made from the source by `python docs/api_reference.py`.
"""
STYLE = {
    "group_by_category": True,
    "heading_level": 3,
    "line_length": 96,
    "members_order": "source",
    "show_bases": False,
    "show_if_no_docstring": False,
    "show_object_full_path": False,
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "show_signature_annotations": True,
    "summary": False,
}


def attrs_constructor(documented: griffe.Class, cls: type) -> griffe.Function:
    """The `__init__` that attrs writes, which is not in the source for griffe to read."""
    fields = {field.alias: field for field in attrs.fields(cls)}
    parameters = []
    for name, parameter in inspect.signature(cls).parameters.items():
        default = parameter.default
        is_keyword = parameter.kind is parameter.KEYWORD_ONLY
        shown = "..." if default is attrs.NOTHING else repr(default)
        if isinstance(default, enum.Enum) and default is not attrs.NOTHING:
            shown = f"{type(default).__name__}.{default.name}"
        parameters.append(
            griffe.Parameter(
                name,
                annotation=documented.all_members[fields[name].name].annotation,
                kind=griffe.ParameterKind[
                    "keyword_only" if is_keyword else "positional_or_keyword"
                ],
                default=None if default is parameter.empty else shown,
            )
        )
    return griffe.Function("__init__", parameters=griffe.Parameters(*parameters))


def complete_class(documented: griffe.Class, cls: type) -> None:
    if attrs.has(cls) and "__init__" not in documented.members:
        documented.set_member("__init__", attrs_constructor(documented, cls))
    if "__init__" in documented.members:
        documented.members["__init__"].returns = None
    for name, member in documented.attributes.items():
        member = member.final_target if member.is_alias else member
        descriptor = getattr(cls, name, None)
        if not member.docstring and inspect.isdatadescriptor(descriptor) and descriptor.__doc__:
            member.docstring = griffe.Docstring(descriptor.__doc__, parent=member)
        if isinstance(generic := getattr(member.value, "function", None), griffe.ExprSubscript):
            member.annotation = str(generic.slice).strip("'")  # The T of `Descriptor[T](...)`.
        member.value = None
    if issubclass(cls, enum.Enum) and cls.__members__:
        names = ", ".join(f"`{name}`" for name in cls.__members__)
        documented.docstring.value += f"\n\nIts members are {names}."


def callable_object(package: griffe.Module, name: str, value: object) -> griffe.Class:
    """An object such as `locate` is shown as its class is, with its call as the signature."""
    cls = package.modules_collection[f"{type(value).__module__}.{type(value).__name__}"]
    call = cls.all_members["__call__"]
    documented = griffe.Class(name, docstring=cls.docstring, bases=cls.bases, parent=cls.parent)
    documented.members.update(cls.all_members)
    documented.set_member(
        "__init__", griffe.Function("__init__", parameters=call.parameters, returns=call.returns)
    )
    return documented


def entry(package: griffe.Module, module: str, name: str, value: object) -> str:
    if isinstance(value, typing.TypeAliasType):
        value = value.__value__
    if typing.get_origin(value) is not None:
        return f"### `{name}`\n\nA type alias for `{re.sub(r'[\w.]+\.', '', repr(value))}`."
    if getattr(value, "__name__", name) != name:
        return f"### `{name}`\n\nAnother name for `{value.__name__}`."
    documented = package.modules_collection[f"{module}.{name}"]
    documented = documented.final_target if documented.is_alias else documented
    if documented.is_class:
        complete_class(documented, value)
    elif documented.is_attribute:
        documented = callable_object(package, name, value)
    if not documented.docstring:
        raise ValueError(f"{module}.{name} is public, but has no docstring")
    for key, method in documented.functions.items():
        if not key.startswith("_") and not method.docstring:
            raise ValueError(f"{module}.{name}.{key} is public, but has no docstring")
    return griffe2md.render_object_docs(documented, STYLE)


def plain_markdown(text: str) -> str:
    """Fences the examples, and unlinks types: griffe2md's anchors exist only in mkdocstrings."""
    text = re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.M)
    text = re.sub(r"\[([*\w]+)\]\(#[\w.]+\)", r"\1", text)
    text = re.sub(r"</?code>", "`", text)
    return re.sub(r"\n{3,}", "\n\n", text).rstrip() + "\n"


def page() -> str:
    package = griffe.load(
        "diagnostics",
        search_paths=[PAGE.parents[2]],
        docstring_parser="google",
        docstring_options={"warnings": False},
    )
    blocks = [INTRODUCTION]
    seen: dict[int, str] = {}
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        blocks.append(f"## `{module_name}`")
        for name in module.__all__:
            value = getattr(module, name)
            if (home := seen.setdefault(id(value), module_name)) != module_name:
                blocks.append(f"### `{name}`\n\nThe same as `{home}.{name}`.")
            else:
                blocks.append(entry(package, module_name, name, value))
    return plain_markdown("\n\n".join(blocks))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

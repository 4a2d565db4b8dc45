"""The documented names and flags, listed in `public_names.txt`, stay backward compatible.

A signature may gain optional parameters, and a command may gain flags and choices.
"""

import ast
import enum
import functools
import importlib
import inspect
import re
from annotationlib import Format, get_annotations
from pathlib import Path

import pytest

from diagnostics.cli.main import main
from tests.support import needs

_TEXT = Path(__file__).with_name("public_names.txt").read_text(encoding="utf-8")
PUBLIC_NAMES = {
    heading.strip("[]"): lines
    for heading, *lines in map(str.splitlines, _TEXT.strip().split("\n\n"))
}
COMMAND_LINES = PUBLIC_NAMES.pop("commands")
REFERENCE = needs.ROOT / "docs" / "reference"


def parse_signature(parameters):
    """Parse the parameter list `parameters`, with each default as its source text."""
    function = ast.parse(f"def f{parameters}: pass").body[0]
    for defaults in function.args.defaults, function.args.kw_defaults:
        defaults[:] = [default and ast.Constant(ast.unparse(default)) for default in defaults]
    scope = {}
    exec(ast.unparse(function), scope)
    return inspect.signature(scope["f"])


def format_default(default):
    if isinstance(default, enum.Enum):
        return f"{type(default).__name__}.{default.name}"
    return repr(default)


def find_incompatibilities(parameters, function):
    """Yield each way in which `function` is incompatible with the parameter list `parameters`."""
    old = parse_signature(parameters).parameters
    new = {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    }
    for position, (name, old_parameter) in enumerate(old.items()):
        if old_parameter.kind in (old_parameter.VAR_POSITIONAL, old_parameter.VAR_KEYWORD):
            if not any(parameter.kind == old_parameter.kind for parameter in new.values()):
                yield f"{old_parameter} was removed"
        elif (new_parameter := new.get(name)) is None:
            yield f"{name} was removed"
        elif new_parameter.kind not in (
            old_parameter.kind,
            new_parameter.POSITIONAL_OR_KEYWORD,
        ) or (
            old_parameter.kind != old_parameter.KEYWORD_ONLY and list(new).index(name) != position
        ):
            yield f"{name} changed its position or kind"
        elif old_parameter.default is not old_parameter.empty and (
            new_parameter.default is new_parameter.empty
            or old_parameter.default not in ("...", format_default(new_parameter.default))
        ):
            yield f"{name} has a different default"
    has_var_positional = any(
        parameter.kind == parameter.VAR_POSITIONAL for parameter in old.values()
    )
    for name, new_parameter in new.items():
        if name not in old and new_parameter.kind not in (
            new_parameter.VAR_POSITIONAL,
            new_parameter.VAR_KEYWORD,
        ):
            if new_parameter.default is new_parameter.empty:
                yield f"{name} is new and required"
            elif has_var_positional and new_parameter.kind != new_parameter.KEYWORD_ONLY:
                yield f"{name} captures an argument of *args"


@pytest.mark.parametrize("module_name", PUBLIC_NAMES)
def test_public_signatures_are_backward_compatible(module_name):
    is_optional = ".integrations." in module_name
    module = (needs.require_module if is_optional else importlib.import_module)(module_name)
    for line in PUBLIC_NAMES[module_name]:
        path, parameters, members = re.fullmatch(r"([\w.]+)(\(.*\))?(?:: (.*))?", line).groups()
        assert path.partition(".")[0] in module.__all__
        value = functools.reduce(getattr, path.split("."), module)
        if parameters:
            assert list(find_incompatibilities(parameters, value)) == [], line
        if members:
            assert set(members.split(", ")) <= value.__members__.keys()


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, *, c=None: None, True),
        (lambda a, b=1, *, c=None, added=None: None, True),
        (lambda a=0, b=1, added=2, c=None: None, True),
        (lambda a, b=1, *, c=None, added: None, False),
        (lambda a, added=0, b=1, *, c=None: None, False),
        (lambda a, *, b=1, c=None: None, False),
        (lambda a, b=2, *, c=None: None, False),
        (lambda a, b, *, c=None: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_only_optional_additions_count_as_compatible(function, is_compatible):
    assert (not any(find_incompatibilities("(a, b=1, *, c=None)", function))) == is_compatible


@pytest.mark.parametrize("command", sorted({line.split()[0] for line in COMMAND_LINES}))
def test_public_flags_and_choices_appear_in_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    help_tokens = set(re.findall(r"[\w-]+", capsys.readouterr().out))
    for name, *tokens in (re.split("[ ,]", line) for line in COMMAND_LINES):
        if name == command:
            assert set(tokens) <= help_tokens


def read_api_page():
    """Return the sections of `api.md`, keyed by module and then by name."""
    _, *modules = re.split(r"^## `(.*)`$", (REFERENCE / "api.md").read_text("utf-8"), flags=re.M)
    entries = {}
    for module, text in zip(modules[::2], modules[1::2], strict=True):
        _, *sections = re.split(r"^### `(.*)`$", text, flags=re.M)
        entries[module] = dict(zip(sections[::2], sections[1::2], strict=True))
    return entries


def test_public_names_match_the_api_page():
    entries = read_api_page()
    assert entries.keys() == PUBLIC_NAMES.keys()
    for module, lines in PUBLIC_NAMES.items():
        public_members = {re.match(r"(\w+)\.?(\w*)", line).groups() for line in lines}
        assert {name for name, _ in public_members} == entries[module].keys()
        for name, text in entries[module].items():
            members = {member for owner, member in public_members if owner == name and member}
            assert set(re.findall(r"^#### `(.*)`$", text, re.M)) <= members, name
            assert members <= set(re.findall(r"\w+", text)), name


def test_every_public_flag_is_documented():
    pages = [REFERENCE / "commands.md", REFERENCE / "validate-merge-diff.md"]
    documented = set(re.findall(r"[\w-]+", " ".join(page.read_text("utf-8") for page in pages)))
    flags = {token for line in COMMAND_LINES for token in line.split() if token.startswith("-")}
    assert flags - documented == set()


@pytest.mark.parametrize("module_name", PUBLIC_NAMES)
def test_annotations_of_public_classes_can_be_evaluated(module_name):
    """`inspect.signature` and `mock.create_autospec` evaluate them."""
    module = needs.require_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        for member in [value, *(vars(value).values() if isinstance(value, type) else ())]:
            if callable(function := getattr(member, "fget", member)):
                assert isinstance(inspect.get_annotations(function), dict)


@pytest.mark.parametrize("module_name", [name for name in PUBLIC_NAMES if name.count(".") < 2])
def test_every_class_in_a_public_signature_is_exported(module_name):
    modules = [
        name for name in PUBLIC_NAMES if not name.endswith(("onnx", "torch", "opentelemetry"))
    ]
    exported = {name for module in modules for name in importlib.import_module(module).__all__}
    module, unexported = importlib.import_module(module_name), set()
    for name in module.__all__:
        value = getattr(module, name)
        members = vars(value).items() if isinstance(value, type) else [(name, value)]
        for member_name, member in members:
            function = getattr(member, "fget", getattr(member, "__func__", member))
            if inspect.isfunction(function) and not member_name.startswith("_"):
                text = str(get_annotations(function, format=Format.STRING))
                for identifier in set(re.findall(r"\w+", text)) - exported:
                    defining_module = getattr(
                        function.__globals__.get(identifier), "__module__", ""
                    )
                    if identifier[0].isupper() and defining_module.startswith("diagnostics."):
                        unexported.add(identifier)
    assert unexported == set()

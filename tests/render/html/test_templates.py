"""The templates refer only to attributes that exist, which no type checker verifies."""

import ast
from pathlib import Path

import jinja2
import pytest
from jinja2 import nodes

import diagnostics.render
from diagnostics.render.html.templating import get_environment

RENDER_DIRECTORY = Path(diagnostics.render.__file__).parent
TEMPLATE_PATHS = sorted((RENDER_DIRECTORY / "html/templates").glob("*.html"))
CLASS_PATHS = [
    *(RENDER_DIRECTORY / "model").glob("*.py"),
    RENDER_DIRECTORY / "html/slowest_passes.py",
    RENDER_DIRECTORY.parent / "sarif/reader.py",
]


def iter_defined_attributes(path):
    """Yield the name of each method, field and instance attribute of the classes in `path`."""
    for class_node in ast.parse(path.read_text(encoding="utf-8")).body:
        for member in class_node.body if isinstance(class_node, ast.ClassDef) else ():
            if isinstance(member, ast.AnnAssign):
                yield member.target.id
            elif isinstance(member, ast.FunctionDef):
                yield member.name
                for node in ast.walk(member):
                    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                        yield node.attr


def iter_used_attributes(template):
    """Yield each attribute that `template` reads, directly or through a filter."""
    for node in template.find_all(nodes.Getattr):
        if getattr(node.node, "name", None) not in ("loop", "macros"):
            yield node.attr
    for node in template.find_all(nodes.Filter):
        if node.name in ("selectattr", "rejectattr"):
            yield node.args[0].value.rpartition(".")[2]
        yield from (keyword.value.value for keyword in node.kwargs if keyword.key == "attribute")


@pytest.mark.parametrize("path", TEMPLATE_PATHS, ids=lambda path: path.name)
def test_every_attribute_in_a_template_is_defined(path):
    defined = {name for class_path in CLASS_PATHS for name in iter_defined_attributes(class_path)}
    defined |= {*dir(str), *dir(dict), "_replace"}
    template = get_environment().parse(path.read_text(encoding="utf-8"))
    assert set(iter_used_attributes(template)) - defined == set()


@pytest.mark.parametrize(
    "source",
    [
        "{{ value.missing }}",
        "{% if value.missing %}{% endif %}",
        "{% for item in value.missing %}{% endfor %}",
        "{{ [value] | selectattr('missing') | list }}",
        "{{ [value] | rejectattr('missing', 'eq', 1) | list }}",
    ],
)
def test_undefined_attribute_raises(source):
    with pytest.raises(jinja2.UndefinedError):
        get_environment().from_string(source).render(value=object())

"""Rendering a template string (PEP 750) as the equivalent f-string."""

from collections.abc import Callable, Mapping, Sequence
from string.templatelib import Interpolation, Template, convert


def resolve_template(value: object) -> object:
    """Return the text of `value` if it is a template string, and otherwise `value`."""
    return render_template(value) if type(value) is Template else value


def format_interpolation(interpolation: Interpolation[object]) -> str:
    value = convert(resolve_template(interpolation.value), interpolation.conversion)
    return format(value, interpolation.format_spec)


def render_template(
    template: Template, formatter: Callable[[Interpolation[object]], str] = format_interpolation
) -> str:
    """Join the literal parts of `template` with what `formatter` returns for each interpolation."""
    return "".join([part if isinstance(part, str) else formatter(part) for part in template])


def format_fields(text: str, args: Sequence[object], fields: Mapping[str, object]) -> str:
    """Return `text.format(*args, **fields)`, in which an argument may be a template string."""
    for value in fields.values():
        if type(value) is Template:
            fields = {name: resolve_template(field) for name, field in fields.items()}
            break
    if args:
        args = [resolve_template(argument) for argument in args]
    return text.format(*args, **fields)

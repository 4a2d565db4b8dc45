"""Lossless conversion between SARIF dictionaries and sarif-om objects.

A property bag's keys become attributes of the `PropertyBag`, with their spelling unchanged:
`bag.count`, `getattr(bag, "security-severity")`, or all of them in `vars(bag)`.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from diagnostics.sarif.schema import get_child_properties
from diagnostics.sarif.types import Json

# If absent, these are inherited from the rule (SARIF 3.27.10, 3.50.2), so sarif-om's defaults would
# change their meaning. They load as None, and are written whenever they are not None.
_INHERITED = frozenset({"level", "enabled"})

# sarif-om was generated from a draft that called a suppression's `status` its `state`.
_RENAMED = {("Suppression", "state"): "status"}

# Extra attributes, which are set on a model only if needed.
_EXPLICIT_DEFAULTS = "_sarif_spelt_out"  # Keys that the file sets to their default value.
_UNKNOWN = "_sarif_unknown"  # Properties that sarif-om has no field for.


class _Layout(NamedTuple):
    attributes: dict[str, str]
    """The attribute name for each SARIF key."""
    defaults: Json
    """The default for each SARIF key whose default is equivalent to omitting the key."""
    empty_arguments: Json
    """The constructor arguments for an object with no properties set."""


def to_model(data: Json, definition: str = "sarifLog") -> Any:
    """Convert `data` to a sarif-om object. `definition` is its type's name in the schema."""
    model_class = _get_model_class(definition)
    if definition == "propertyBag":
        bag = model_class()
        vars(bag).update(data)
        return bag

    layout, nested = _get_layout(model_class), get_child_properties(definition)
    model = model_class(**layout.empty_arguments)
    state = vars(model)
    for key, value in data.items():
        if key not in layout.attributes:
            state.setdefault(_UNKNOWN, {})[key] = value
            continue
        if key in nested and value is not None:
            value = _to_models(value, *nested[key])
        elif key in layout.defaults and value == layout.defaults[key]:
            state.setdefault(_EXPLICIT_DEFAULTS, set()).add(key)
        state[layout.attributes[key]] = value
    return model


def from_model(model: Any) -> Json:
    """Return a deep copy of `model` as a dictionary. Any nested object may already be one."""
    data: Json = _to_json(model)
    return data


def _to_models(value: Any, definition: str, container: type | None) -> Any:
    if container is list:
        return [to_model(item, definition) for item in value]
    if container is dict:
        return {key: to_model(item, definition) for key, item in value.items()}
    return to_model(value, definition)


def _to_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _to_json(item) for key, item in value.items()}
    class_name = get_sarif_om_name(value.__class__)
    if class_name is None:
        return value
    if class_name == "PropertyBag":
        entries = vars(value).items()
        return {key: _to_json(item) for key, item in entries if key != "tags" or item is not None}
    data = _get_explicit_properties(value)
    if class_name == "SarifLog":
        data.setdefault("runs", None)  # SARIF 3.13.4: required, and null if the tool failed.
    elif class_name == "Result" and _has_spurious_level(value):
        del data["level"]
    return data


def _get_explicit_properties(model: Any) -> Json:
    """Return the properties of `model` that are set, except defaults that the file omitted."""
    layout, state = _get_layout(model.__class__), vars(model)
    data = {}
    for key, attribute in layout.attributes.items():
        value = state[attribute]
        if value is None:
            continue
        is_default = key in layout.defaults and value == layout.defaults[key]
        if not is_default or key in state.get(_EXPLICIT_DEFAULTS, ()):
            data[key] = _to_json(value)
    return data | _to_json(state[_UNKNOWN]) if _UNKNOWN in state else data


def _has_spurious_level(result: Any) -> bool:
    """Return whether `result` has sarif-om's default level, "warning", but is not a failure.

    `Result(kind="pass")` gets that level, which only the kind "fail" may have.
    """
    return result.kind not in ("fail", None) and result.level == "warning"


@functools.cache
def _get_model_class(definition: str) -> Any:
    import sarif_om  # Takes over 100 ms, which a program that only saves need not pay.

    return getattr(sarif_om, definition[0].upper() + definition[1:])


@functools.cache
def get_sarif_om_name(value_class: type) -> str | None:
    """Return the name of the sarif-om class that `value_class` is or extends, or None."""
    bases = (base for base in value_class.__mro__ if base.__module__.startswith("sarif_om."))
    return next((base.__name__ for base in bases), None)


@functools.cache
def _get_layout(model_class: type) -> _Layout:
    layout = _Layout({}, {}, {})
    for field in attrs.fields(model_class):
        if (key := field.metadata.get("schema_property_name")) is None:
            continue  # A field added by a user's subclass.
        key = _RENAMED.get((str(get_sarif_om_name(model_class)), key), key)
        layout.attributes[key] = field.name
        if field.default is attrs.NOTHING or key in _INHERITED:
            layout.empty_arguments[field.name] = None
        elif field.default is not None:
            factory = getattr(field.default, "factory", None)
            layout.defaults[key] = factory() if factory else field.default
    return layout

"""Resolution of references to rules and other descriptors (SARIF 3.52, 3.54)."""

from collections.abc import Iterator

from diagnostics.sarif.schema import Objects
from diagnostics.sarif.types import Json
from diagnostics.sarif.uris import get_item

DESCRIPTOR_KINDS = ("rules", "notifications", "taxa")


class Descriptors:
    """The descriptors of a run's driver, extensions and taxonomies."""

    def __init__(self, run: Json) -> None:
        tool = run.get("tool", {})
        self.driver: Json = tool.get("driver", {})
        self.extensions: list[Json] = tool.get("extensions", [])
        self.taxonomies: list[Json] = run.get("taxonomies", [])
        self.components = [self.driver, *self.extensions, *self.taxonomies]
        self._components: dict[tuple[str, str], Json] = {}
        self._descriptors: dict[tuple[int | None, str, str, str], tuple[Json, Json]] = {}
        for component in self.components:
            self._index_component(component)

    def find_component(self, reference: Json, kind: str = "rules") -> Json:
        """Resolve the `toolComponentReference` `reference`. Return `{}` if there is no match."""
        guid = reference.get("guid", "").lower()
        if ("guid", guid) in self._components:
            return self._components["guid", guid]
        if reference.get("index", -1) >= 0:
            # The spec indexes extensions, but its own samples index taxonomies for a taxon.
            components = self.taxonomies if kind == "taxa" and self.taxonomies else self.extensions
            return get_item(components, reference["index"])
        if "name" in reference:
            return self._components.get(("name", reference["name"]), {})
        return {} if guid else self.driver

    def find_descriptor(self, reference: Json, kind: str = "rules") -> tuple[Json, Json]:
        """Resolve `reference` by index, guid or id, in that order, to `(descriptor, component)`.

        The descriptor is `{}` if there is no match. An index that conflicts with the id is ignored
        as stale, which happens when a tool filters its rules.
        """
        component = self.find_component(reference.get("toolComponent", {}), kind)
        descriptor = get_item(component.get(kind, []), reference.get("index"))
        if descriptor and matches_id(reference, descriptor):
            return descriptor, component
        # Without a toolComponent, search the driver first and then the extensions.
        scope = id(component) if "toolComponent" in reference else None
        if match := self._descriptors.get((scope, kind, "guid", reference.get("guid", "").lower())):
            return match
        id_segments = reference.get("id", "").split("/", 32)
        while id_segments:  # SARIF 3.27.5: "CA5350/md5" is a sub-rule of "CA5350".
            if match := self._descriptors.get((scope, kind, "id", "/".join(id_segments))):
                return match
            id_segments.pop()
        return {}, component

    def iter_references(self, objects: Objects) -> Iterator[tuple[Json, str]]:
        """Yield each `reportingDescriptorReference` in `objects` with its descriptor kind."""
        for definition, key, kind in (
            ("result", "rule", "rules"),
            ("notification", "associatedRule", "rules"),
            ("notification", "descriptor", "notifications"),
        ):
            yield from (
                (referrer[key], kind) for referrer in objects.select_with_key(definition, key)
            )
        for definition in ("result", "threadFlowLocation"):
            for referrer in objects.select_with_key(definition, "taxa"):
                yield from ((taxon, "taxa") for taxon in referrer["taxa"])
        for invocation in objects["invocation"]:
            for kind in ("rule", "notification"):
                for override in invocation.get(f"{kind}ConfigurationOverrides", ()):
                    yield override.get("descriptor", {}), f"{kind}s"
        for relationship in objects["reportingDescriptorRelationship"]:
            target = relationship.get("target", {})
            yield target, self.infer_target_kind(target)

    def infer_target_kind(self, target: Json) -> str:
        """Return the descriptor kind of a relationship's `target`, which SARIF 3.53.2 omits."""
        for kind in ("taxa", "rules", "notifications"):
            descriptor, _ = self.find_descriptor(target, kind)
            if descriptor and all(
                descriptor.get(key) == target[key] for key in {"id", "guid"} & set(target)
            ):
                return kind
        return "rules" if self.find_descriptor(target)[1].get("rules") else "taxa"

    def _index_component(self, component: Json) -> None:
        if "guid" in component:
            self._components.setdefault(("guid", component["guid"].lower()), component)
        if "name" in component:
            self._components.setdefault(("name", component["name"]), component)
        for kind in DESCRIPTOR_KINDS:
            for descriptor in component.get(kind, ()):
                names = {"id": descriptor.get("id"), "guid": descriptor.get("guid", "").lower()}
                for key, name in names.items():
                    for scope in (None, id(component)) if name else ():
                        entry = descriptor, component
                        self._descriptors.setdefault((scope, kind, key, name), entry)


def build_rule_reference(result: Json) -> Json:
    """Combine the `rule`, `ruleId` and `ruleIndex` of `result` in one reference (SARIF 3.27.7)."""
    reference = dict(result.get("rule", ()))
    if "ruleId" in result:
        reference.setdefault("id", result["ruleId"])
    if "ruleIndex" in result and reference.get("index", -1) < 0:
        reference["index"] = result["ruleIndex"]
    return reference


def matches_id(reference: Json, descriptor: Json) -> bool:
    """Return whether the id of `reference` is that of `descriptor` or a sub-rule (SARIF 3.52.4).

    Also return True if either has no id.
    """
    reference_id, descriptor_id = reference.get("id"), descriptor.get("id")
    return (
        reference_id is None
        or descriptor_id is None
        or f"{reference_id}/".startswith(f"{descriptor_id}/")
    )

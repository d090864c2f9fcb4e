"""Which revisions may share a collection name. Both the device and the aggregator enforce this.

A compatibility spec is JSON: the immutable settings, and each attribute's meaning in "attributes".
"""

from collections.abc import Mapping

from ..typing_shim import Any
from .schedule import ONCE

CompatibilitySpec = Mapping[str, Any]

_LIST_KEYS = ("choices", "any_of")


def find_conflicts(left: CompatibilitySpec, right: CompatibilitySpec) -> list[str]:
    """Return the incompatible settings or attributes. Symmetric, since old releases stay in use."""
    keys = left.keys() | right.keys()
    if left.get("period") != ONCE or right.get("period") != ONCE:
        keys -= {"attributes"}  # A repeating collection may add and remove attributes.
    if changed_keys := sorted(key for key in keys if left.get(key) != right.get(key)):
        return changed_keys
    left_attributes, right_attributes = left.get("attributes", {}), right.get("attributes", {})
    append_only = "operator" in left  # In DAP mode, a label's index must not change.
    return [
        f"attribute {name}"
        for name in sorted(left_attributes.keys() & right_attributes.keys())
        if not _is_attribute_compatible(left_attributes[name], right_attributes[name], append_only)
    ]


def describe_remedy(stored: CompatibilitySpec, new: CompatibilitySpec) -> str:
    """Return the list edits that would make `new` compatible with `stored`, or "" if none would."""
    append_only = "operator" in stored
    remedies, restored_attributes = [], dict(new.get("attributes", {}))
    for name, old_spec in stored.get("attributes", {}).items():
        new_spec = restored_attributes.get(name, old_spec)
        if not find_conflicts(
            {**stored, "attributes": {name: old_spec}}, {**stored, "attributes": {name: new_spec}}
        ):
            continue
        for key in old_spec.keys() & new_spec.keys() & set(_LIST_KEYS):
            old_labels, new_labels = old_spec[key], new_spec[key]
            added_labels = [label for label in new_labels if label not in old_labels]
            restored_attributes[name] = {**new_spec, key: old_labels + added_labels}
            deleted = ", ".join(f'"{label}"' for label in old_labels if label not in new_labels)
            remedies.append(
                f"put {deleted} back in `attributes.{name}`"
                if deleted
                else f"restore the order of `attributes.{name}`"
            )
    if not remedies or find_conflicts(stored, {**new, "attributes": restored_attributes}):
        return ""
    rule = "keeps its labels, in order" if append_only else "keeps its labels"
    return f"{'; '.join(remedies)}: a list {rule}, because old releases stay in use"


def merge_specs(left: CompatibilitySpec, right: CompatibilitySpec) -> dict[str, Any]:
    """Return the union of two compatible specs: every attribute, with its longer list."""
    attributes = dict(left.get("attributes", {}))
    for name, spec in right.get("attributes", {}).items():
        attributes[name] = max(attributes.get(name, spec), spec, key=_count_labels)
    return {**left, "attributes": attributes}


def _is_attribute_compatible(
    left: CompatibilitySpec, right: CompatibilitySpec, append_only: bool
) -> bool:
    """Whether the specs are equal, except that one list may extend the other."""
    shorter, longer = sorted((left, right), key=_count_labels)
    for key in _LIST_KEYS:
        if key in shorter and key in longer:
            labels = set(shorter[key])
            if append_only:
                common_labels = longer[key][: len(labels)]
            else:
                common_labels = [label for label in longer[key] if label in labels]
            longer = {**longer, key: common_labels}
    return shorter == longer


def _count_labels(spec: CompatibilitySpec) -> int:
    return sum(len(spec.get(key, ())) for key in _LIST_KEYS)

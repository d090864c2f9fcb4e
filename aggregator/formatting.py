"""Formatting helpers that the command line and the web pages share."""

from client_sdk import Collection
from client_sdk.privacy.mechanisms import BinaryRandomizedResponse


def format_count(count: float, noun: str) -> str:
    """Return text such as "1 report" or "1,200 reports"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def get_configured_and_derived_p(collection: Collection) -> tuple[float | None, float | None]:
    """Return (p, None) if p is valid as the `p` setting, or (None, p) if it is only derived.

    A derived p belongs to k-ary randomized response over several answers. As the `p` setting it
    would apply to each answer separately, at a higher privacy loss.
    """
    mechanism = collection.groups[0].mechanism
    is_single_answer = len(collection.attributes) == 1 and not collection.schedule.repeats
    is_joint = isinstance(mechanism, BinaryRandomizedResponse) and mechanism.shared
    return (None, collection.p) if is_joint and not is_single_answer else (collection.p, None)

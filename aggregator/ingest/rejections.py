"""Records rejected reports for the Health page: once each, however often a device retries."""

import re
from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from ..storage.store import Transaction

# By collection name and outcome: accepted, headcount, duplicate, retry or a rejection code.
type OutcomeCounts = Counter[tuple[str, str]]

# Only text of these forms is stored.
_NAME_PATTERN = re.compile(r"[\w.-]{1,64}", re.ASCII)
_REVISION_PATTERN = re.compile(r"[0-9a-f]{16}")


class RejectedReport(NamedTuple):
    """A rejected report, with what it claimed to be as far as that could be parsed."""

    collection_name: str  # Empty unless the collection is registered.
    code: str
    id: str = ""
    claimed_name: str = ""
    claimed_revision: str = ""

    def compute_fingerprint(self) -> int:
        return int.from_bytes(blake2b(repr(self).encode(), digest_size=7).digest())


def record_rejections(
    tx: Transaction, reports: Sequence[RejectedReport], day: str
) -> OutcomeCounts:
    """Store the unknown names and revisions among `reports`, and return their outcomes."""
    outcomes: OutcomeCounts = Counter()
    if not reports:
        return outcomes
    fingerprints = {report: report.compute_fingerprint() for report in reports if report.id}
    new_fingerprints = tx.add_rejection_fingerprints(fingerprints.values())
    names, revisions = Counter[str](), Counter[tuple[str, str]]()
    for report in reports:
        if report.id and fingerprints[report] not in new_fingerprints:
            outcomes[report.collection_name, "retry"] += 1
            continue
        new_fingerprints.discard(fingerprints.get(report, -1))
        outcomes[report.collection_name, report.code] += 1
        if report.code == "unknown_collection" and _NAME_PATTERN.fullmatch(report.claimed_name):
            names[report.claimed_name] += 1
        if report.code == "unknown_revision" and _REVISION_PATTERN.fullmatch(
            report.claimed_revision
        ):
            revisions[report.collection_name, report.claimed_revision] += 1
    tx.record_unknown_collections(names, day)
    tx.record_unknown_revisions(revisions, day)
    return outcomes

"""The JSON document that a device stores for one collection name. Its keys are the format."""

from ..delivery.outbox import Destination, Outbox
from ..typing_shim import Any

STATE_FORMAT = 3


class OpenPeriod(Destination):
    """A sampled period in which the app ran, until its report is built."""

    collection: dict[str, Any]  # The revision that opened it, and under which it is reported.
    segments: dict[str, str]
    answers: dict[str, str]  # Serialized true answers, which are stored in a separate file.


class StateDocument(Outbox):
    """The budget ledger, the consent record and the outbox."""

    promise: dict[str, Any] | None  # The merged compatibility spec of all releases run so far.
    refused: bool  # Whether the user's latest choice is no.
    agreed: list[str] | None  # The segments that the user's consent covered.
    drawn: dict[str, int | None]  # By window: its sampled period, or None once consumed.
    open: dict[str, OpenPeriod]  # By period.
    marks: dict[str, int]  # By event window in which the app ran; see event_ledger.py.
    sealed: int  # The number of reports ever built.


def create_document() -> StateDocument:
    """Return a new device's document. A key that a stored document lacks takes this value."""
    return StateDocument(
        promise=None,
        refused=False,
        agreed=None,
        drawn={},
        open={},
        marks={},
        sealed=0,
        outbox=[],
        error=None,
    )

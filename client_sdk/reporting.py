"""The privacy boundary: true codes go in, and an upload request with randomized answers out."""

from collections.abc import Mapping

from .collection.collection import Collection
from .protocol import UploadRequest


def build_report(
    collection: Collection, codes: Mapping[str, int], period: int, segments: Mapping[str, str]
) -> UploadRequest:
    """Randomize `codes` and encode the report.

    Every call samples fresh noise and so spends budget. On a device, only the ledger may call it.
    """
    answers = collection.randomize_codes(codes)
    return collection.trust_model.encode_report(answers, period, segments)

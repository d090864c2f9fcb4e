"""Trust models: whom a device must trust, and everything that follows from that choice."""

from ...privacy.attribute_types.base import ConfigTable
from .base import PrivacyConfig, TrustModel, parse_privacy_parameter
from .local import LocalTrustModel

__all__ = [
    "LocalTrustModel",
    "PrivacyConfig",
    "TrustModel",
    "parse_privacy_parameter",
    "select_trust_model",
]


def select_trust_model(source: ConfigTable) -> type[TrustModel]:
    """Return the trust model of a collection file: DAP if it has a `[helper]`, else local."""
    if "helper" not in source:
        return LocalTrustModel
    if "max_events" in source:
        from .events import EventTrustModel

        return EventTrustModel
    from .dap import DapTrustModel  # Deferred, to keep start-up fast in local mode.

    return DapTrustModel

"""The joint privacy loss of several collections on one device."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from ..privacy import accounting
from ..typing_shim import TYPE_CHECKING

if TYPE_CHECKING:
    from .collection import Collection


def compute_joint_epsilon(
    collections: Sequence[Collection], report_counts: Sequence[int] | None = None
) -> float:
    """Return the ε of all `collections` together, at δ = 10⁻⁹ if any has a helper.

    Collections whose noise is calibrated in ρ add in ρ. The others are pure DP, and add in ε.
    `report_counts` has each one's argument to `compute_privacy_loss`; the default is its lifetime.
    """
    if report_counts is None:
        report_counts = [collection.schedule.window_count for collection in collections]
    counts = list(zip(collections, report_counts, strict=True))
    if len(counts) == 1:  # Exact, where a round trip through ρ would not be.
        return collections[0].compute_privacy_loss(report_counts[0])
    pure_epsilon, rho = 0.0, Fraction(0)
    for collection, count in counts:
        if collection.task and not collection.task.is_pure:
            rho += collection.task.compute_rho(count)
        else:
            pure_epsilon += collection.compute_privacy_loss(count)
    return pure_epsilon + (accounting.convert_rho_to_epsilon(rho) if rho else 0)

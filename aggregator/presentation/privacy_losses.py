"""The values of ε that apply to a collection, each with what it covers."""

from collections.abc import Callable, Mapping

from client_sdk import Collection


def list_privacy_losses(collection: Collection) -> dict[str, float]:
    """Return each ε that the consent text states, by a description for end users."""
    return _LISTERS[collection.trust_model.name](collection)


def _list_local_losses(collection: Collection) -> dict[str, float]:
    losses = {"The answers in one report": collection.epsilon}
    if (report_count := collection.schedule.window_count) > 1:
        description = f"The answers in all reports of one device, {report_count:,} at most"
        losses[description] = collection.compute_privacy_loss(report_count)
    return losses


def _list_dap_losses(collection: Collection) -> dict[str, float]:
    losses = {
        "All answers of one device, while either server is honest": collection.budget,
        "One report, if the two servers collude": collection.epsilon,
    }
    if collection.schedule.repeats:
        description = "All answers of one device, if the two servers collude"
        losses[description] = collection.trust_model.collusion_epsilon
    return losses


_LISTERS: Mapping[str, Callable[[Collection], dict[str, float]]] = frozendict(
    local=_list_local_losses, dap=_list_dap_losses
)

"""`twocoins explain`: describe what a collection sends, and its privacy loss."""

import click

from aggregator.formatting import get_configured_and_derived_p
from client_sdk import Collection
from client_sdk.collection.task import Task

from ..options import EXISTING_FILE, format_option, load_collection
from ..output import print_data, print_derived_p, print_wrapped


@click.command()
@click.argument("file", type=EXISTING_FILE)
@format_option
def explain(file: str, format_: str) -> None:
    """Say in plain words what a collection sends and costs."""
    collection = load_collection(file)
    if format_ != "table":
        summary = _build_summary(collection)
        print_data(format_, [summary], summary | {"text": collection.explain()})
        return
    print_wrapped(collection.explain())
    print_derived_p(collection)
    for task in collection.trust_model.tasks:
        print_wrapped(f"\nFor developers: {_describe_task(task)}")
    print_wrapped(f"\nRevision: {collection.revision}")


def _describe_task(task: Task) -> str:
    contributions = "two reports differ"
    if task.max_events:
        contributions = f"in each of {task.max_events} windows, two devices' reports differ"
    return (
        f"a report has {task.length:,} entries, and {contributions} in at most "
        f"{task.sensitivity:,}. Each server adds {task.noise.describe()} to each entry of a "
        "batch's total."
    )


def _build_summary(collection: Collection) -> dict[str, object]:
    configured_p, derived_p = get_configured_and_derived_p(collection)
    summary: dict[str, object] = {
        "name": collection.name,
        "revision": collection.revision,
        "epsilon": collection.epsilon,
        "p": configured_p,
        "shared_coin_p": derived_p,
        "k": collection.counter_layout.yes_no_answer_count or None,
        "period": collection.schedule.unit,
        "periods": collection.schedule.period_count,
        "most_reports": collection.schedule.window_count,
        "budget": collection.budget,
    }
    if collection.helper:
        task = collection.get_task()
        summary |= {
            "operator": collection.helper.operator,
            "entries": task.length,
            "sensitivity": task.sensitivity,
            "noise": task.noise.sampler,
            "noise_scale": float(task.noise.scale),
            "max_events": task.max_events,
            "collusion_epsilon": collection.trust_model.collusion_epsilon,
        }
    return summary

"""The `audit` command."""

import click

lazy from simulations.privacy_audit import auditor

from ..options import EXISTING_FILE, format_option, privacy_options
from ..output import print_data, print_table, print_wrapped, show_progress
from .simulation_options import helper_option, resolve_collection_options


@click.command()
@click.argument("file", type=EXISTING_FILE, required=False)
@privacy_options
@helper_option
@click.option("--attributes", type=int, help="How many, with --p or --epsilon.  [default: 1]")
@click.option("--samples", type=int, help="Runs on each input.  [default: enough for a verdict]")
@format_option
def audit(
    file: str | None,
    p: float | None,
    epsilon: float | None,
    collection: str | None,
    helper: bool,
    attributes: int | None,
    samples: int | None,
    format_: str,
) -> None:
    """Measure the privacy loss of the real samplers.

    Runs them on the most revealing answers to the collection in FILE, and compares a lower bound
    on ε with the claim. Exits with 1 if the claim is violated.
    """
    has_privacy = helper or any(value is not None for value in (file, p, epsilon, collection))
    if (file and collection) or not has_privacy:
        raise click.ClickException("name one collection file, or give --p or --epsilon")
    resolved = resolve_collection_options(p, epsilon, file or collection, helper, attributes)
    with show_progress("Sampling") as progress:
        result = auditor.audit(resolved, samples, progress)
    if format_ == "table":
        _print_audit(result)
    else:
        print_data(format_, result.rows, result.to_dict())
    if result.verdict == auditor.VIOLATED:
        details = "".join(f"; the {k} sampler sent {v}" for k, v in result.impossible.items())
        details += "".join(
            f"; a device sent {row['observed']} {row['part']}"
            for row in result.contributions
            if row["verdict"] == auditor.VIOLATED
        )
        raise click.ClickException(
            f"a sampler's privacy loss exceeds its claim{details}. Do not ship it."
        )


def _print_audit(result: auditor.Audit) -> None:
    print_wrapped(
        f"Ran the device's sampler and the bulk one {result.samples:,} times on each input.\n"
    )
    rows = [
        [r["sampler"], r["part"], f"{r['claimed']:.4f}", f"{r['at_least']:.4f}", r["verdict"]]
        for r in result.rows
    ]
    print_table(["sampler", "part", "claimed ε", "measured ε, at least", "verdict"], rows, 2)
    if result.contributions:
        print_wrapped("")
        rows = [list(map(str, row.values())) for row in result.contributions]
        print_table(["a device's contribution", "bound", "observed", "verdict"], rows)
    if any(row["sampler"] == "servers" for row in result.rows):
        print_wrapped(
            "\nThe device and bulk rows are randomized response alone: all that remains if the two "
            "servers collude. The budget rests on the shares and on the servers' noise."
        )
    if result.verdict == auditor.CONFIRMED:
        print_wrapped("\nNo violation: every measured ε is just under its claim, as it should be.")
    elif result.verdict == auditor.UNDECIDED:
        _explain_undecided(result)


def _explain_undecided(result: auditor.Audit) -> None:
    print_wrapped("\nNo violation was seen, but not every claim could be confirmed.")
    rows = [row for row in result.rows if row["verdict"] == auditor.UNDECIDED]
    counts = [(row["samples_needed"], row["samples"]) for row in rows]
    if unmet := [required for required, actual in counts if required and required > actual]:
        print_wrapped(f"There were too few samples to tell; run again with --samples {max(unmet)}.")
    if any(required is None for required, _ in counts):
        print_wrapped(
            "There were too few samples to tell where ε is this extreme, and no practical number "
            "would be enough."
        )
    if any(required and required <= actual for required, actual in counts):
        print_wrapped("A sampler may add more noise than it should, which would bias estimates.")

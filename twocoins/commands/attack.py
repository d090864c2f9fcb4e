"""The `attack` command."""

import click

lazy from simulations import plots
lazy from simulations.privacy_audit import attacks

from ..options import format_option, privacy_options, seed_option
from ..output import format_privacy_setting, print_data, print_table, print_wrapped
from .simulation_options import helper_option, resolve_collection_options

# Each attack's conclusion without and with a helper, as a template over the attack's facts.
_CONCLUSIONS = {
    ("averaging", False): "Fresh noise at every launch averages out. Reusing one noisy answer "
    "(memoized) hides the answer, but shows when it changes. twocoins paces: {reports} reports in "
    "all, and so stays within the limit of its budget, ε = {budget:.3g}.",
    ("averaging", True): "Servers that collude see every report, and randomized response averages "
    "out. A dishonest aggregator alone can put each report in a batch of its own reports "
    "(isolated), but the helper's noise keeps it within the limit of the budget, ε = {budget:.3g}.",
    ("reconstruction", False): "Enough exact counts reveal every answer. With noise, "
    "ε = {epsilon:.3g} sets the limit, however many are published. Figures vary by about a point "
    "from run to run.",
    ("reconstruction", True): "Enough exact counts reveal every answer. With noise, "
    "ε = {epsilon:.3g} sets the limit. A helper aggregates each report once, so subsets cannot "
    "overlap: at best, the aggregator batches each person alone with its own reports (isolated).",
    ("poisoning", False): "Debiasing amplifies poisoned reports too: the more private, the "
    "further. Keep the server's rate limit on, and remove a bad day with `twocoins forget`.",
    ("poisoning", True): "Every honest device answers everything, and the servers check that each "
    "entry is 0 or 1, so a poisoned report moves each count by one at most. Keep the rate "
    "limit on.",
}


@click.command()
@click.argument("name", type=click.Choice(["averaging", "reconstruction", "poisoning"]))
@privacy_options
@helper_option
@click.option("--share", type=float, help="Of malicious devices, in poisoning.  [default: 0.01]")
@seed_option
@click.option("--plot", type=click.Path(dir_okay=False), help="Write a .png, .svg or .pdf.")
@format_option
def attack(
    name: str,
    p: float | None,
    epsilon: float | None,
    collection: str | None,
    helper: bool,
    share: float | None,
    seed: int | None,
    plot: str | None,
    format_: str,
) -> None:
    """Show what an attacker learns or distorts, on synthetic devices.

    The default privacy is --epsilon 1; poisoning sweeps p.
    """
    if share is not None and name != "poisoning":
        raise click.ClickException("--share is for the poisoning attack; drop it")
    if plot:
        plots.validate_plot_path(plot)
    arguments: dict[str, object] = {} if share is None else {"share": share}
    if helper or any(value is not None for value in (p, epsilon, collection)):
        arguments["privacy"] = resolve_collection_options(
            p, epsilon, collection, helper, default=attacks.DEFAULT_ATTACK_PRIVACY
        )
    result = getattr(attacks, name)(seed=seed, **arguments)
    if plot:
        plots.save_figure(plots.attack_plot(result), plot)
    if format_ == "table":
        _TABLE_PRINTERS[name](result)
        print_wrapped("\n" + _CONCLUSIONS[name, result.facts["helper"]].format(**result.facts))
    else:
        print_data(format_, result.rows, result._asdict())
    if plot:
        print_wrapped(f"\nWrote {plot}.", err=format_ != "table")


def _print_averaging(result: attacks.Attack) -> None:
    facts = result.facts
    subject = "The budget is" if facts["helper"] else "A report costs"
    print_wrapped(
        f"An observer links all the reports of one device, launched once a {facts['unit']}. "
        f"{subject} ε = {facts['epsilon']:.3g}. How often do they guess right?\n"
    )
    keys = [*facts["designs"], "limit"]
    labels = {"answer": "the answer, by launch {}", "change": "at which of {} it changed"}
    rows = [
        [labels[row["question"]].format(row["launches"]), *(f"{row[key]:.1%}" for key in keys)]
        for row in result.rows
    ]
    print_table(["guessing", *keys], rows)


def _print_reconstruction(result: attacks.Attack) -> None:
    print_wrapped(
        f"Counts of yeses are published for overlapping subsets of {result.facts['people']} "
        "people, and an attacker solves for each person. How many do they get right? Guessing "
        "gets 50%.\n"
    )
    headings = {"laplace": "Laplace noise", "randomized": "randomized answers"}
    keys = [*result.facts["designs"], "limit"]
    rows = [[str(row["counts"]), *(f"{row[key]:.1%}" for key in keys)] for row in result.rows]
    print_table(["counts", *(headings.get(key, key) for key in keys)], rows)


def _print_poisoning(result: attacks.Attack) -> None:
    print_wrapped(
        f"{100 * result.facts['share']:g}% of the devices skip randomization, to raise one "
        "estimate. How many points does it move?\n"
    )
    rows = [
        [
            format_privacy_setting(row),
            row["attribute"],
            *(f"{100 * row[key]:+,.2f}" for key in ("shift", "without_noise")),
        ]
        for row in result.rows
    ]
    print_table(["setting", "attribute", "shift", "with no noise"], rows, 2)


_TABLE_PRINTERS = {
    "averaging": _print_averaging,
    "reconstruction": _print_reconstruction,
    "poisoning": _print_poisoning,
}

"""The `estimate` command."""

import click

lazy from aggregator.tabular.estimating import estimate_csv
lazy from aggregator.tabular.privacy_parameters import Privacy, SurveyDesign

from ..options import (
    CSV_FILE,
    FRACTION,
    candidate_option,
    column_option,
    confidence_option,
    format_option,
    privacy_options,
    read_privacy,
)
from ..output import print_estimates, show_progress


@click.command()
@click.argument("csv", type=CSV_FILE)
@privacy_options
@click.option(
    "--yes-if-yes",
    type=FRACTION,
    help="For any other survey design: the probability of a yes if the true answer is yes.",
)
@click.option("--yes-if-no", type=FRACTION, help="The probability of a yes if it is no.")
@column_option
@click.option(
    "--by", multiple=True, metavar="COLUMN", help="Estimate for each of its values. Repeatable."
)
@confidence_option
@candidate_option
@format_option
def estimate(
    csv: str,
    p: float | None,
    epsilon: float | None,
    collection: str | None,
    yes_if_yes: float | None,
    yes_if_no: float | None,
    columns: tuple[str, ...],
    by: tuple[str, ...],
    confidence: float,
    candidates: tuple[str, ...],
    format_: str,
) -> None:
    """Turn a CSV of noisy answers into true rates.

    An empty cell is an answer that was not asked. Warner's design, which asks the question with
    probability 0.7 and otherwise its negation, is --yes-if-yes 0.7 --yes-if-no 0.3.
    """
    privacy = _resolve_design(p, epsilon, collection, yes_if_yes, yes_if_no)
    with show_progress("Reading") as progress:
        rows = estimate_csv(
            csv,
            privacy,
            columns,
            confidence=confidence,
            candidates=candidates or None,
            by=by,
            progress=progress,
        )
    print_estimates(rows, format_, confidence, by)


def _resolve_design(
    p: float | None,
    epsilon: float | None,
    collection: str | None,
    yes_if_yes: float | None,
    yes_if_no: float | None,
) -> Privacy | SurveyDesign:
    if yes_if_yes is None and yes_if_no is None:
        return read_privacy(p, epsilon, collection)
    if yes_if_yes is None or yes_if_no is None or (p, epsilon, collection) != (None, None, None):
        raise click.ClickException(
            "give --yes-if-yes and --yes-if-no together, with no --p, --epsilon or --collection"
        )
    design = SurveyDesign(yes_if_yes, yes_if_no)
    design.validate_probabilities()
    return design

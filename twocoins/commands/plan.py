"""The `plan` command."""

import click

from client_sdk import Collection
from client_sdk.collection.schedule import PERIOD_UNITS
lazy from aggregator.tabular.privacy_parameters import Privacy
lazy from simulations.planning import planner, settings

from ..options import (
    FRACTION,
    devices_option,
    format_option,
    load_collection,
    margin_option,
    parse_count,
    privacy_options,
    read_privacy,
)
from ..output import print_data, print_wrapped
from .simulation_options import helper_option, resolve_collection_options
lazy from .plan_output import print_plan


@click.command()
@click.option("--users", type=parse_count, metavar="N", help="Monthly active users who consent.")
@click.option(
    "--return-rate",
    type=FRACTION,
    default=0.5,
    show_default=True,
    help="The fraction of them who run the app again in a later month. Only those report.",
)
@devices_option
@margin_option
@privacy_options
@helper_option
@click.option("--attributes", type=int, help="How many yes/no questions.  [default: 1]")
@click.option("--months", type=int, help="Ask them monthly, for this many.  [default: once]")
@click.option("--budget", type=float, help="For all of --months.  [default: 4 reports' ε]")
@click.option(
    "--period",
    type=click.Choice(PERIOD_UNITS[1:]),
    help="Try this period, in place of the file's or of months.",
)
@click.option("--rate", type=float, help="The rate you expect.  [default: the worst case]")
@format_option
def plan(
    users: int | None,
    return_rate: float,
    devices: int | None,
    margin: float | None,
    p: float | None,
    epsilon: float | None,
    collection: str | None,
    helper: bool,
    attributes: int | None,
    months: int | None,
    budget: float | None,
    period: str | None,
    rate: float | None,
    format_: str,
) -> None:
    """Find the users, margin or privacy from the other two.

    Privacy is --p, --epsilon or --collection. With a collection and both of the others, it finds
    the most private setting for that file. It also says what would narrow a margin.
    """
    has_setting = (p, epsilon) != (None, None)
    privacy: Privacy | None = None
    if months is not None or budget is not None:
        if collection:
            raise click.ClickException("the file has its own periods and budget; change them there")
        privacy = _build_monthly_collection(p, epsilon, helper, attributes, months, budget)
    elif helper or collection:
        privacy = resolve_collection_options(p, epsilon, collection, helper, attributes)
    elif has_setting:
        privacy = read_privacy(p, epsilon, None)
    if period:
        if not (isinstance(privacy, Collection) and privacy.schedule.repeats):
            raise click.ClickException("--period needs --months, or a file that repeats")
        privacy = settings.replace_settings(privacy, period=period)
    result = planner.plan(
        privacy,
        devices=devices,
        users=users,
        return_rate=return_rate,
        margin=margin,
        attributes=None if isinstance(privacy, Collection) else attributes,
        rate=rate,
    )
    if format_ != "table":
        document = result.to_dict()
        row = {key: value for key, value in document.items() if key not in planner.NESTED_FIELDS}
        print_data(format_, [row], document)
        return
    if not collection and attributes is None:
        print_wrapped(
            "This is for one yes/no question. For more, give --attributes or --collection.\n"
        )
    print_plan(result, has_real_dates=bool(collection))
    if budget is not None and result.budget > budget:
        print_wrapped(
            f"That margin takes a budget of {result.budget:g}, more than your {budget:g}.\n"
        )
    if collection and result.solved != "privacy" and not (helper or has_setting or period):
        options = f"--collection {collection} --devices {result.devices}"
        click.echo(f"Next, test it: twocoins simulate {options}")
    else:
        lines = result.lines.split("\n") + ([f'period = "{period}"'] if period else [])
        _print_settings(lines, helper and not (collection and load_collection(collection).helper))


def _build_monthly_collection(
    p: float | None,
    epsilon: float | None,
    use_helper: bool,
    attribute_count: int | None,
    month_count: int | None,
    budget: float | None,
) -> Collection:
    default = settings.DEFAULT_PRIVACY
    if month_count is None:
        raise click.ClickException("--budget is for a repeating collection; give --months")
    if not use_helper:
        once = resolve_collection_options(p, epsilon, None, False, attribute_count, default)
        return settings.with_monthly_schedule(once, month_count, budget)
    if epsilon is not None and budget is not None:
        raise click.ClickException("with a helper --epsilon is the budget; give only one of them")
    once = settings.resolve_collection(default, attribute_count)
    monthly = settings.with_monthly_schedule(once, month_count)
    return settings.with_helper(monthly, epsilon if budget is None else budget, p)


def _print_settings(lines: list[str], needs_helper_table: bool) -> None:
    print_wrapped("Put this in your collection file, in place of its privacy settings:\n")
    click.echo("".join(f"    {line}\n" for line in lines))
    if needs_helper_table:
        print_wrapped(
            "It also needs `key` and a [helper] table, as `twocoins init --helper` writes them, "
            "and can have no `epsilon` or `weight`."
        )
    print_wrapped("Next, see what your users will be told: twocoins explain FILE")

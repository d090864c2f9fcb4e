"""The view of the Compare page, for two ranges of periods or two values of a segment."""

from dataclasses import replace
from functools import partial

from flask import Response

from ...errors import InputError
from ...estimation.rows import ComparisonRow, get_column_names
from ...query.parameters import Query
from .comparison import summarize_comparison
from .links import ROWS_PER_PAGE, VERSUS_PREFIX, paginate_items
from .page_context import PageContext
from .period_ranges import add_default_baseline, has_overlapping_ranges
from .segment_values import select_default_pair


def show_compare(context: PageContext) -> Response:
    """Show each estimate minus its baseline."""
    engine, parameters = context.engine, context.parameters
    if not engine.periods and not context.loader.device_rows:
        return context.render_empty_page("compare.html")
    pairs = {name: select_default_pair(engine, name) for name in engine.splittable_segments}
    render_compare = partial(context.render_page, "compare.html", default_pairs=pairs)
    if not engine.periods or parameters.errors.keys() & {"from", "versus_from"}:
        return render_compare()
    if not parameters.has_baseline and not context.query.versus_where:
        context.set_query(_choose_baseline(context, pairs))
    if not (context.schedule.repeats or context.query.versus_where):
        return render_compare()
    if not context.query.versus_where and has_overlapping_ranges(context.schedule, context.query):
        parameters.errors["versus_from"] = "The two ranges overlap. Choose another baseline"
        return render_compare()
    names = context.get_selected_names()
    try:
        if context.is_csv_request:
            query = context.build_download_query(names)
            rows = engine.get_api_comparisons(query) if names else []
            subject = [*context.query.attributes, "comparison"]
            columns = get_column_names(ComparisonRow, query.by)
            return context.download_rows(subject, query, rows, columns)
        comparison = summarize_comparison(engine, context.query, names)
    except InputError as error:  # Such as a value that is compared with itself.
        parameters.errors["versus_from"] = str(error)
        return render_compare()
    return render_compare(
        comparison=comparison,
        change_page=paginate_items(comparison.changes, ROWS_PER_PAGE),
        suspect_names=comparison.suspect_names,
    )


def _choose_baseline(context: PageContext, default_pairs: dict[str, list[str]]) -> Query:
    """Compare the two values that a filter selects, or else two ranges of periods."""
    query = context.query
    for segment in default_pairs:
        selection = query.where.get(segment, ())
        pair = [value for value in context.engine.segments[segment] if value in selection]
        if len(pair) == 2:
            return _compare_values(context, segment, *reversed(pair))
    if context.schedule.repeats:
        return add_default_baseline(context.engine, query)
    if segment := next((name for name in default_pairs if name not in query.where), ""):
        return _compare_values(context, segment, *default_pairs[segment])
    return query


def _compare_values(context: PageContext, segment: str, value: str, baseline: str) -> Query:
    context.urls.set_parameter(segment, value)
    context.urls.set_parameter(VERSUS_PREFIX + segment, baseline)
    where = {**context.query.where, segment: [value]}
    return replace(context.query, where=where, versus_where={segment: [baseline]})

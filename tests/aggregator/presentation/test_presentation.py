"""Number formats, chart geometry and card templates."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2 import Environment, FileSystemLoader
from support.common import MONTHLY, make_collection

from aggregator import presentation
from aggregator.presentation import DisplayEstimate, charts, create_card
from aggregator.presentation.number_formats import COUNT_FORMAT, PERCENT_FORMAT, NumberFormat

make_format = NumberFormat.from_span


@pytest.mark.parametrize(
    ("low", "high", "number_format", "labels"),
    [
        (0, 0.37, PERCENT_FORMAT, "0% 10% 20% 30% 40%"),
        (0, 0.013, PERCENT_FORMAT, "0.0% 0.5% 1.0% 1.5%"),
        (0, 54_000, COUNT_FORMAT, "0 20k 40k 60k"),
        (0, 0, COUNT_FORMAT, "0 1"),
        (-10, 10, make_format(-10, 10), "−10 −5 0 5 10"),
        (1, 5, make_format(1, 5), "1 2 3 4 5"),
        (1.48e9, 1.52e9, make_format(0, 2e9), "1.48G 1.49G 1.50G 1.51G 1.52G"),
    ],
)
def test_axis_ticks_are_round_numbers(low, high, number_format, labels):
    assert [text for _, text in charts.build_axis(low, high, number_format).ticks] == labels.split()


@given(
    st.sampled_from([(0, 1), (-10, 10), (1, 99), (0.001, 0.002), (1990, 2030), (-1e15, 1e15)]),
    st.lists(st.floats(0, 1), min_size=2, max_size=2),
)
def test_axis_includes_its_data_and_stays_within_the_span(span, proportions):
    span_length = span[1] - span[0]
    low, high = (span[0] + span_length * share for share in sorted(proportions))
    axis = charts.build_axis(low, high, make_format(*span))
    assert (
        span[0] <= axis.low <= low + span_length * 1e-6
        and high - span_length * 1e-6 <= axis.high <= span[1]
    )
    assert 0 < len({text for _, text in axis.ticks}) == len(axis.ticks) <= 7


def make_point(first, low, high, length=1):
    periods = range(first, first + length)
    return DisplayEstimate(
        (low + high) / 2, low, high, 100, periods=periods, provisional=first == 5
    )


def test_trend_line_breaks_at_missing_or_suppressed_periods():
    series = [
        make_point(0, 0, 0.2),
        make_point(1, 0.2, 0.4),
        make_point(3, 0.1, 0.3),
        make_point(4, 0, 1),
        make_point(5, 0.1, 0.3),
    ]
    trend = charts.build_trend_chart(series, str, from_zero=True)
    assert trend.line_path == "M0,75 20,25M59.4,50 60.6,50M99.4,50 100.6,50"
    assert trend.band_path == "M0,50 20,0 20,50 0,100M60,25 80,0 100,25 100,75 80,100 60,75"
    assert trend.provisional_x == 90
    assert (
        charts.build_trend_chart([make_point(3, 0, 1), make_point(4, 0, 1)], str, from_zero=True)
        is None
    )


def test_trend_line_is_horizontal_over_pooled_periods():
    trend = charts.build_trend_chart(
        [make_point(0, 0, 0.2, length=4), make_point(4, 0.2, 0.4)], str, from_zero=True
    )
    assert (trend.line_path, trend.max_window_length) == ("M0,75 75,75 100,25", 4)


def test_area_chart_stacks_and_drops_to_zero_at_missing_periods():
    estimates = [
        DisplayEstimate(trend=[make_point(0, low, low + 0.1), make_point(2, 0.2, 0.3, 2)])
        for low in (0, 0.4)
    ]
    assert [path for _, path in charts.build_area_chart(estimates, str, 2).layers] == [
        "M0,100V95.0H25V100H50V75.0H100V100",
        "M0,100V50.0H25V100H50V50.0H100V100",
    ]


def test_area_chart_labels_earlier_values_beyond_the_legend():
    shares = {"1.3": (0, 0, 0.9), "1.1": (0.9, 0, 0), "1.2": (0, 0.9, 0), "unused": (0, 0, 0)}
    estimates = [
        DisplayEstimate(label=name, trend=[make_point(p, s, s) for p, s in enumerate(series)])
        for name, series in shares.items()
    ]
    chart = charts.build_area_chart(estimates, str, legend_count=1)
    assert [name for name, _ in chart.layers] == ["1.3", "1.2", "1.1"]
    assert chart.labels == [(50, 55, "1.2"), (16.67, 55, "1.1")]


@pytest.mark.parametrize(
    ("number_format", "values", "text"),
    [
        (PERCENT_FORMAT, (0.5, 0.48, 0.52), "50.0% 48.0–52.0%"),
        (PERCENT_FORMAT, (0.8, 0.8, 0.8), "80.0% exact"),
        (PERCENT_FORMAT, (0, 0, 0.0002), "0.0% under 0.1%"),
        (make_format(-10, 10), (-0.7, -1.5, -0.01), "−0.7 −1.5 to 0.0"),
        (make_format(-10, 10), (-0.725, -0.76, -0.69), "−0.72 −0.76 to −0.69"),
        (make_format(0, 4e9), (1.5e9, 1.4712e9, 1.5288e9), "1.50G 1.47G–1.53G"),
        (
            make_format(1.5e9, 1.5e9 + 9),
            (1.5e9, 1.5e9, 1.5e9 + 1),
            "1,500,000,000.00 1,500,000,000.00–",
        ),
        (COUNT_FORMAT, (2_500_000, 2_400_001, 2_600_001), "2,500,000 2,400,001–2,600,001"),
    ],
)
def test_estimate_precision_follows_its_interval(number_format, values, text):
    estimate = DisplayEstimate(*values, number_format=number_format)
    assert f"{estimate.formatted_value} {estimate.formatted_interval}".startswith(text)


@pytest.mark.parametrize(
    ("low", "high", "text"),
    [
        (-0.034, -0.0004, "−3.40 −0.04"),
        (-0.034, 0.0004, "−3.40 +0.04"),
        (-0.034, -1e-12, "−3.400 −0.000"),
        (-0.034, 0.02, "−3.4 +2.0"),
    ],
)
def test_difference_bounds_keep_their_signs(low, high, text):
    assert (
        " ".join(map(PERCENT_FORMAT.with_sign_precision(low, high).format_signed, (low, high)))
        == text
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "at least 73%"),
        ({"noise": 0.4}, "Too few reports for any"),
        ({"low": 0.15, "noise": 0}, "Too few reports for any"),
        ({"suspect": True}, "Too few reports for any"),
    ],
)
def test_suppressed_label_shows_lower_bound_only_if_clearly_high(fields, expected):
    collection = make_collection({"used": {"any_of": ["query"]}}, epsilon=1)
    card = create_card("used", collection.attributes["used"])
    values = {"estimate": 1, "low": 0.738, "high": 1, "noise": 0.14, "reports": 420} | fields
    card.add_estimates([replace(card.create_estimate("query"), **values)])
    environment = Environment(loader=FileSystemLoader(presentation.TEMPLATE_DIRECTORY))
    presentation.configure_environment(environment)
    macros = environment.get_template("cards.html").make_module(
        {"schedule": collection.schedule, "confidence": 0.95}
    )
    assert expected in macros.render_card(card)


def test_cards_render_without_flask():
    collection = make_collection(
        {"a": "<A>", "b": {"choices": ["a_long_name/of.parts"]}}, epsilon=1, budget=1, **MONTHLY
    )
    cards = [create_card(name, attribute) for name, attribute in collection.attributes.items()]
    for card, value in zip(cards, (True, "a_long_name/of.parts"), strict=True):
        card.add_estimates(
            [
                replace(
                    card.create_estimate(value),
                    estimate=0.2,
                    low=0.1,
                    high=0.3,
                    reports=9,
                    periods=range(1),
                )
            ]
        )
    environment = Environment(loader=FileSystemLoader(presentation.TEMPLATE_DIRECTORY))
    presentation.configure_environment(environment)
    macros = environment.get_template("cards.html").make_module(
        {"schedule": collection.schedule, "confidence": 0.95}
    )
    cards[1].add_estimates(
        [replace(cards[1].create_estimate("other"), estimate=0.9, low=0.4, high=1, reports=9)]
    )
    assert "1 of 2 has too few reports to be ranked" in macros.render_card(cards[1])
    assert "&lt;A&gt;" in macros.render_rate_table(cards[:1]) and "<a " not in macros.render_card(
        cards[1]
    )
    assert "name/<wbr>of" in macros.render_card(cards[1]) and "10.0–30.0%" in macros.render_card(
        cards[1]
    )

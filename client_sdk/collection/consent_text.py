"""Consent text. It addresses end users, so its strings use plain words and the coin story."""

from __future__ import annotations

import math
from collections.abc import Sequence
from textwrap import wrap
from typing import TYPE_CHECKING

from .composition import compute_joint_epsilon
from .schedule import MAX_REPORT_AGE_DAYS, MAX_UPLOAD_ATTEMPTS

if TYPE_CHECKING:
    from .collection import Collection

_SUMMARY_LINE_COUNT, _SUMMARY_WIDTH = 9, 80
_EXTRA_LINE_COUNT = 3  # For each further collection in a summary.
_OPENING_QUESTION_LINE_COUNT = 3
_UNITS_BY_PRECISION = ("day", "week", "month", "quarter")
_REDUCER_PHRASES = {
    "random": "from one use, picked at random",
    "sum": "added up",
    "max": "the highest",
    "last": "the last",
}


def get_opening_sentences(collections: Sequence[Collection]) -> list[str]:
    """Return what is asked, what is never sent, whom the user trusts, and that it is opt-in."""
    questions = _list_questions(collections)
    return [
        " ".join(_wrap_items("These reports ask", questions, _OPENING_QUESTION_LINE_COUNT)),
        "They never hold your name, a device id or the answer to any other question.",
        _describe_trust(collections),
        "They are opt-in: nothing is sent unless you agree, and you can turn them off at any time.",
    ]


def format_explanation(collections: Sequence[Collection]) -> str:
    """Return the full consent text: the questions, the opening sentences, then the details."""
    paragraphs = [
        *map(_format_questions, collections),
        " ".join(get_opening_sentences(collections)[1:]),
    ]
    if len(collections) == 1:
        return "\n\n".join([*paragraphs, *get_privacy_paragraphs(collections[0])])
    for collection in collections:
        paragraphs += [f"About {collection.name}:", *get_privacy_paragraphs(collection)]
    epsilon = format_epsilon(compute_joint_epsilon(collections))
    has_helper = any(collection.helper for collection in collections)
    condition = ", at δ = 10⁻⁹, unless the servers collude" if has_helper else ""
    return "\n\n".join([*paragraphs, f"Together they cost at most {epsilon}{condition}."])


def format_summary(collections: Sequence[Collection]) -> str:
    """Return the short consent text: 9 lines of 80 columns, and 3 more per further collection.

    The privacy terms are never truncated. The remaining lines go first to the fields that are
    sent without noise, then to the questions.
    """
    protection_lines = [
        "Never sent: your name or a device id. The server sees your network address.",
        *wrap(_describe_trust(collections), _SUMMARY_WIDTH, break_on_hyphens=False),
    ]
    frequency = f"Off unless you agree. {_describe_frequency(collections)};"
    cost = f"privacy cost ε = {_format_upper_bound(compute_joint_epsilon(collections))}."
    closing = f"{frequency} {cost}"
    closing_lines = [closing] if len(closing) <= _SUMMARY_WIDTH else [frequency, cost]
    line_count = _SUMMARY_LINE_COUNT + _EXTRA_LINE_COUNT * (len(collections) - 1)
    free_line_count = max(2, line_count - len(protection_lines) - len(closing_lines))
    cleartext_fields = _list_cleartext_fields(collections)
    cleartext_lines = _wrap_items("Sent without noise", cleartext_fields, free_line_count - 1)
    question_lines = _wrap_items(
        "Asks", _list_questions(collections), free_line_count - len(cleartext_lines)
    )
    return "\n".join([*question_lines, *protection_lines, *cleartext_lines, *closing_lines])


def get_privacy_paragraphs(collection: Collection) -> list[str]:
    """Return paragraphs on the noise, the privacy loss, and what is sent without noise."""
    return [*collection.trust_model.describe_privacy(), _describe_cleartext(collection)]


def compute_max_posterior(epsilon: float, prior: float = 0.1) -> float:
    """Return the highest posterior probability that an ε-DP output can give an observer."""
    return prior / (prior + (1 - prior) * math.exp(-epsilon))


def format_max_posterior(posterior: float) -> str:
    if posterior > 0.999:
        return "near certainty"
    return f"{math.ceil(posterior * 1000) / 10:g}% at most"


def format_epsilon(epsilon: float) -> str:
    """Format ε with its effect on a prior of 10%."""
    return f"ε = {epsilon:.5g} (10% to {format_max_posterior(compute_max_posterior(epsilon))})"


def format_percent(probability: float) -> str:
    """Format a probability, without ever rounding it to 0% or 100%."""
    if probability > 0.999:
        return "over 99.9%"
    return "under 0.1%" if probability < 0.001 else f"{probability * 100:.3g}%"


def describe_warner(p: float) -> str:
    """Describe independent randomized response with truth probability `p`."""
    return (
        f"For each answer the truth is told {format_percent(p)} of the time (p = {p:.15g}), and "
        "otherwise a coin is tossed."
    )


def _format_upper_bound(epsilon: float) -> str:
    """Round ε up to two decimals, or keep five digits if it is below 1."""
    return f"{epsilon if epsilon < 1 else math.ceil(round(epsilon * 100, 6)) / 100:.5g}"


def _format_questions(collection: Collection) -> str:
    lines = [f"{collection.name} asks:"]
    for attribute in collection.attributes.values():
        has_default_reducer = attribute.reducer == attribute.supported_reducers[0]
        reducer = "" if has_default_reducer else f"; {_REDUCER_PHRASES[attribute.reducer]}"
        lines.append(f"  - {attribute.description} ({attribute.describe_values()}{reducer})")
    return "\n".join(lines)


def _list_questions(collections: Sequence[Collection]) -> list[str]:
    """Return the descriptions, with each collection's first one ahead of any that can be cut."""
    by_collection = [[item.description for item in c.attributes.values()] for c in collections]
    first_questions = [questions[0] for questions in by_collection]
    return first_questions + [text for questions in by_collection for text in questions[1:]]


def _describe_trust(collections: Sequence[Collection]) -> str:
    sentences = {c.name: c.trust_model.describe_trust() for c in collections}
    if len(distinct_sentences := set(sentences.values())) == 1:
        return distinct_sentences.pop()
    return " ".join(f"{name}: {sentence}" for name, sentence in sentences.items())


def _describe_frequency(collections: Sequence[Collection]) -> str:
    schedules = [collection.schedule for collection in collections]
    report_count = sum(schedule.window_count for schedule in schedules)
    reports = "1 report" if report_count == 1 else f"{report_count} reports"
    if all(schedule.repeats for schedule in schedules):
        return f"At most {reports} until {max(schedule.ends for schedule in schedules)}"
    return "One report, ever" if report_count == 1 else f"At most {reports}, ever"


def _list_cleartext_fields(collections: Sequence[Collection]) -> list[str]:
    units = {"day" if c.headcount else c.schedule.unit for c in collections}
    activity = "that this device ran the app"
    if unit := next((unit for unit in _UNITS_BY_PRECISION if unit in units), None):
        activity += f" {'on' if unit == 'day' else 'in'} a given {unit}"
    segment_names = dict.fromkeys(name for c in collections for name in c.segments)
    return [activity, *segment_names, "the revision of these questions"]


def _wrap_items(title: str, items: list[str], max_lines: int) -> list[str]:
    """Wrap as many items as fit in `max_lines`, followed by the count of those omitted."""

    def wrap_first(count: int) -> list[str]:
        omitted = [f"and {len(items) - count} more"] if count < len(items) else []
        return wrap(f"{title}: {'; '.join(items[:count] + omitted)}.", _SUMMARY_WIDTH)

    if len(all_lines := wrap_first(len(items))) <= max_lines:
        return all_lines
    if count := next(n for n in range(len(items)) if len(wrap_first(n + 1)) > max_lines):
        return wrap_first(count)
    return wrap(" ".join(all_lines), _SUMMARY_WIDTH, max_lines=max_lines, placeholder=" …")


def _describe_cleartext(collection: Collection) -> str:
    unit = collection.schedule.unit
    fields = [f"the {unit} it is about"] if collection.schedule.repeats else []
    fields += [f"{name} ({', '.join(values)})" for name, values in collection.segments.items()]
    fields.append("the revision of these questions, which can show the app's version")
    sentences = [f"Sent without noise: {'; '.join(fields)}."]
    if collection.headcount:
        sentences.append(
            f"When the app first runs in a {unit} that your device will report on, it at once "
            "sends the same, with no answers, to be counted. That shows the day of that run, even "
            "if you later leave or withdraw."
        )
    sentences.append(
        "A report holds no name, device identifier or time of day. Until it is acknowledged it is "
        f"sent again, up to {MAX_UPLOAD_ATTEMPTS} times in {MAX_REPORT_AGE_DAYS} days, under one "
        "random id that links those tries. As with any request, the server can see your network "
        "address while the report arrives."
    )
    return " ".join(sentences)

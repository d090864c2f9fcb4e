"""The templates of the commented collection files that `init` writes."""

import json
import math
import re
import secrets
import textwrap
from collections.abc import Sequence
from datetime import date, timedelta
from typing import NamedTuple

from client_sdk.collection.schedule import ONCE, Schedule
from client_sdk.privacy.attribute_types.listed import MAX_LABEL_COUNT

from .app_inspection import AppDescription, derive_version_label

CANDIDATES_FILE_NAME = "crash-sites.txt"
_PERIOD_COUNTS = frozendict(day=730, week=104, month=24, quarter=8)  # About two years.
_CRASH_WEEK_COUNT = 52
_MIN_LABEL_BOUND, _MAX_LABEL_BOUND = 3, 12
_NAME_SUFFIX_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"

_NAME_SECTION = """\
# Ship this file inside your app, and give the same file to `twocoins serve`.

# Unique to your app: apps on one device that share a name would share one budget. Once devices
# have reported, the settings below are immutable; to change them, use a new name.
name = "{name}"
"""
_APP_LINE = "app = {app_name}  # Collections of one app share the Releases page.\n"
_LOCAL_PRIVACY_SECTION = """
# The privacy loss of one report: lower is more private and needs more devices.
# `twocoins plan` helps you to choose.
epsilon = {epsilon}
"""
_DAP_PRIVACY_SECTION = """
# The privacy loss of all of a device's reports, if either server is honest. Lower is more
# private and needs more devices; `twocoins plan` helps you to choose.
budget = {epsilon}

# Randomized response on the device: the true answer with probability p, else a random one.
p = 0.9

# Your aggregator's public key, as `twocoins keygen` prints it.
key = {key}
"""
_SCHEDULE_COMMENT = """
# With these lines a device reports on periods, through `record`. Without them it reports once,
# through `submit`. `twocoins init --period week` gives dates that make whole weeks.
"""
_HELPER_SECTION = """
[helper]
operator = {operator}  # Who runs it. Your users are shown this name.
url = {url}
key = {helper_key}
"""
_GAUSSIAN_SETTINGS = 'noise = "gaussian"  # Half the variance of the default. Janus lacks it.\n'
_JANUS_SETTINGS = """\
# Janus does not check that a batch holds one period, so each period is a separate task.
task_per_period = true
"""
_SPLIT_HINT = '# split = ["version"]  # Estimates by version, with wider margins.\n'
_ATTRIBUTES_SECTION = """
# Yes/no attributes, each with the description that your users will see.
[attributes]
dark_mode = "Uses the dark theme"
screen_reader = "Has a screen reader on"

# [attributes.theme]
# description = "The colour theme"
# choices = ["light", "dark", "auto"]

# [attributes.commands]
# description = "Commands used"
# any_of = ["open", "export", "search"]  # A release may append to a list.

# [attributes.seconds]
# description = "How long a run took"
# buckets = [0.1, 1, 10]
# keep = "random"  # One run of the period, sampled uniformly.

# [attributes.rating]
# description = "The rating given"
# range = [0, 10]
"""
_TEXT_ATTRIBUTE_SECTION = """
# [attributes.homepage]
# description = "The home page's domain"
# text = true
# candidates = ["example.com", "example.org"]  # These can change at any time.
"""
_SEGMENTS_SECTION = """
# Segments split the results. They are sent WITHOUT noise, so keep them few and coarse.
# [segments]
# os = ["linux", "darwin", "win32"]
"""
_VERSION_SECTION = """
# Segments split the results. They are sent WITHOUT noise, so keep them few and coarse.
[segments]
version = [{label}]  # `twocoins sync` appends each release.
"""
_RUN_ATTRIBUTES_SECTION = """
# The SDK fills in these attributes. Users see each description. Fewer give narrower margins.
[attributes]
failed = { description = "A run failed", keep = "random" }
# seconds = { description = "How long a run took", buckets = [0.1, 1, 10], keep = "random" }
# error = { description = "The kind of uncaught exception", choices = ["none", "OSError"] }
"""
_LABEL_LIST_SECTION = """
[attributes.{name}]
description = "{description}"
max_labels = {max_labels}  # A device that used more in one period keeps this many, at random.
any_of = [  # `twocoins sync` appends to this list. Never remove or move a released entry.
{lines}
]
"""
_MAX_EVENTS_LINE = "max_events = 4  # A device reports at most this many crashes, ever."
_CRASH_ATTRIBUTES_SECTION = f"""
[attributes.crash_site]
description = "The version and function in which it crashed"
text = true
candidates_file = "{CANDIDATES_FILE_NAME}"  # Only the server reads it. `twocoins sync` extends it.
"""


class DapSettings(NamedTuple):
    """The settings of a collection with a helper. The user fills in any empty ones later."""

    key: str
    operator: str
    url: str
    helper_key: str
    is_janus: bool

    def list_missing_keys(self) -> list[str]:
        values = {
            "key": self.key,
            "helper.operator": self.operator,
            "helper.url": self.url,
            "helper.key": self.helper_key,
        }
        return [toml_key for toml_key, value in values.items() if not value]


def generate_collection_name(project_name: str) -> str:
    """Return a name with a random suffix, so that equally named projects do not collide."""
    stem = re.sub(r"[^a-z0-9]+", "-", project_name.lower())[:50].strip("-") or "app"
    return f"{stem}-{''.join(secrets.choice(_NAME_SUFFIX_ALPHABET) for _ in range(6))}"


def regenerate_collection_name(name: str) -> str:
    """Return `name` with a new random suffix."""
    return generate_collection_name(re.sub(f"-[{_NAME_SUFFIX_ALPHABET}]{{6}}$", "", name))


def render_usage_collection(
    name: str,
    epsilon: float,
    schedule: Schedule,
    dap_settings: DapSettings | None,
    app: AppDescription | None,
) -> str:
    """Return the file's text. `epsilon` is one report's, or with `dap_settings` the budget."""
    headcount_line = "headcount = true  # Counts active devices, including those that never return."
    if dap_settings:
        settings = _render_dap_settings(
            epsilon, _render_schedule(schedule, headcount_line), dap_settings
        )
        settings += _SPLIT_HINT if app and app.version else ""
    else:
        budget_line = f"budget = {4 * epsilon}  # The limit on a device's total privacy loss."
        settings = _LOCAL_PRIVACY_SECTION.format(epsilon=epsilon)
        settings += _render_schedule(schedule, budget_line, headcount_line)
    examples = _ATTRIBUTES_SECTION + _TEXT_ATTRIBUTE_SECTION + _SEGMENTS_SECTION
    return _render_names(name, app) + settings + (_render_app(app) if app else examples)


def render_crash_collection(
    name: str, budget: float, today: date, dap_settings: DapSettings, app: AppDescription
) -> str:
    """Return the text of an event collection that reports crash sites for one year."""
    schedule = _render_schedule(create_schedule("week", today, _CRASH_WEEK_COUNT), _MAX_EVENTS_LINE)
    settings = _render_dap_settings(budget, schedule, dap_settings)
    return _render_names(name, app) + settings + _CRASH_ATTRIBUTES_SECTION


def create_schedule(unit: str, today: date, period_count: int | None = None) -> Schedule:
    """Return a schedule of whole periods, because a partial one can't be compared with others."""
    if unit == ONCE:
        return Schedule(ONCE, today)
    get_start_date = Schedule(unit, today).get_start_date
    end_date = get_start_date(period_count or _PERIOD_COUNTS[unit]) - timedelta(days=1)
    return Schedule(unit, get_start_date(0), end_date)


def choose_max_labels(label_count: int) -> int:
    """Return a default bound. It is a heuristic: devices use few labels, even of a long list."""
    return min(max(math.ceil(math.sqrt(label_count)), _MIN_LABEL_BOUND), _MAX_LABEL_BOUND)


def quote_string(text: str) -> str:
    """Return a string literal that is valid in both TOML and Python."""
    return json.dumps(text, ensure_ascii=False)


def _render_names(name: str, app: AppDescription | None) -> str:
    app_line = _APP_LINE.format(app_name=quote_string(app.program)) if app else ""
    return _NAME_SECTION.format(name=name) + app_line


def _render_schedule(schedule: Schedule, *extra_lines: str) -> str:
    """Return the settings of a repeating collection, commented out if `schedule` is `once`."""
    comment, prefix = "\n", ""
    if not schedule.repeats:
        schedule, comment, prefix = (
            create_schedule("month", schedule.starts),
            _SCHEDULE_COMMENT,
            "# ",
        )
    lines = [
        f'period = "{schedule.unit}"',
        f"starts = {schedule.starts}",
        f"ends = {schedule.ends}",
    ]
    return comment + "".join(f"{prefix}{line}\n" for line in (*lines, *extra_lines))


def _render_dap_settings(budget: float, schedule_section: str, settings: DapSettings) -> str:
    values = {key: quote_string(str(value)) for key, value in settings._asdict().items()}
    return "".join(
        [
            _DAP_PRIVACY_SECTION.format(epsilon=budget, **values),
            schedule_section,
            _HELPER_SECTION.format(**values),
            _JANUS_SETTINGS if settings.is_janus else _GAUSSIAN_SETTINGS,
        ]
    )


def _render_app(app: AppDescription) -> str:
    sections = [_RUN_ATTRIBUTES_SECTION]
    if app.version:
        label = quote_string(derive_version_label(app.version))
        sections.insert(0, _VERSION_SECTION.format(label=label))
    if app.commands:
        sections.append(_render_label_list("commands", "Commands used", app.commands))
    if app.flags and len(app.commands) + len(app.flags) <= MAX_LABEL_COUNT:
        sections.append(_render_label_list("flags", "Options used, without values", app.flags))
    return "".join(sections)


def _render_label_list(name: str, description: str, labels: Sequence[str]) -> str:
    lines = textwrap.indent(",\n".join(map(quote_string, labels)) + ",", "    ")
    return _LABEL_LIST_SECTION.format(
        name=name, description=description, max_labels=choose_max_labels(len(labels)), lines=lines
    )

"""Creates the successor of a repeating collection, and finds the collections that need one."""

import re
from collections.abc import Mapping
from datetime import date, timedelta
from pathlib import Path

import tomlkit

from client_sdk import Collection

from .collection_template import create_schedule, regenerate_collection_name

NOTICE_DAYS = 180  # Users must upgrade to a release that has the successor before `ends`.


def render_successor(path: Path, collection: Collection, today: date) -> tuple[Path, str]:
    """Return the default path and the text of the file that continues `collection`.

    It is a copy of `path` with a new name and the same number of periods. It starts the day after
    `ends`, or with the current period if that is later.
    """
    previous = collection.schedule
    next_day = previous.ends + timedelta(days=1)
    schedule = create_schedule(previous.unit, max(next_day, today), previous.period_count)
    starts = max(next_day, schedule.starts)  # `ends` may be inside a period.
    document = tomlkit.parse(path.read_text("utf-8-sig"))
    name = regenerate_collection_name(collection.name)
    document.update(name=name, app=collection.app_name, starts=starts, ends=schedule.ends)
    stem = re.sub(r"-\d{4}-\d\d$", "", path.stem)
    return path.with_stem(f"{stem}-{starts:%Y-%m}"), document.as_string()


def find_expiring_paths(collections: Mapping[Path, Collection], today: date) -> list[Path]:
    """Return the files that end within `NOTICE_DAYS`, unless a later one shares an attribute."""
    repeating = {path: item for path, item in collections.items() if item.schedule.repeats}
    return [
        path
        for path, collection in repeating.items()
        if (collection.schedule.ends - today).days <= NOTICE_DAYS
        and not any(
            other.schedule.ends > collection.schedule.ends
            and other.attributes.keys() & collection.attributes.keys()
            for other in repeating.values()
        )
    ]

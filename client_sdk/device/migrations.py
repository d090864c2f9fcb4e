"""Converts state format 1. Format 2 needs only defaults for the keys that it lacks."""

import json
from typing import Any

from ..collection import compatibility
from ..collection.collection import Collection
from ..delivery import outbox
from ..privacy.attribute_types import ReducedValue
from ..protocol import build_json_request
from .document import OpenPeriod, StateDocument, create_document


def migrate_format_1(stored: dict[str, Any]) -> StateDocument:
    """Format 1 stored no consented segments, so the next run with consent sets them."""
    document, spec = create_document(), stored["terms"]
    for period, open_period in stored["open"].items():
        collection = Collection.from_dict(open_period["collection"])
        spec = compatibility.merge_specs(spec, collection.compatibility_spec)
        document["open"][period] = OpenPeriod(
            url=None,
            attributes=sorted(collection.attributes),
            collection=open_period["collection"],
            segments=open_period["segments"],
            answers={
                name: attribute.serialize_value(
                    ReducedValue(int(open_period["codes"][name], 16), 1)
                )
                for name, attribute in collection.attributes.items()
            },
        )
    for stored_entry in stored["outbox"]:
        answers = json.loads(stored_entry["body"])["answers"]
        destination = outbox.Destination(url=stored_entry["url"], attributes=sorted(answers))
        entry = outbox.create_entry(
            build_json_request(stored_entry["body"]), destination, stored_entry["sealed"]
        )
        entry.update(
            {
                "tries": stored_entry["tries"],
                "tried": stored_entry["tried"],
                "wait": stored_entry["wait"],
            }
        )
        # Format 1 did not count which attempts reached a server; the device may have been offline.
        entry["reached"] = min(stored_entry["tries"], outbox.EARLY_ATTEMPT_COUNT)
        document["outbox"].append(entry)
    document.update({"promise": spec, "drawn": stored["drawn"], "sealed": stored["sealed"]})
    document["error"] = stored.get("error")
    return document

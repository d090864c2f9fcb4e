"""An alert, and the JSON document that is posted for it."""

import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Literal, NamedTuple

_MAX_QUOTED_LENGTH = 300  # Discord refuses a message of over 2,000 characters.
# Slack interprets <…> even in a code span, and some receivers find mentions there.
_LOOKALIKES = str.maketrans(
    {
        "`": "\N{MODIFIER LETTER GRAVE ACCENT}",
        "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
        ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
        "@": "\N{FULLWIDTH COMMERCIAL AT}",
        "&": "\N{FULLWIDTH AMPERSAND}",
    }
)


class Alert(NamedTuple):
    """A finding. Two with the same collection, kind and subject are one alert."""

    collection: str
    kind: Literal["crash_site", "unlisted_crash", "regression", "aggregation_blocked"]
    subject: tuple[object, ...]
    summary: str  # Every value that is not a number must have passed through `quote_text`.
    figures: Mapping[str, object]

    @property
    def id(self) -> str:
        identity = json.dumps([self.collection, self.kind, *self.subject])
        return sha256(identity.encode()).hexdigest()[:32]

    def encode(self) -> str:
        text = f"{quote_text(self.collection)}: {self.summary}"
        document = {"id": self.id, "kind": self.kind, "collection": self.collection, "text": text}
        slack_fields = {"unfurl_links": False, "unfurl_media": False}
        discord_fields = {"content": text, "allowed_mentions": {"parse": []}}
        return json.dumps({**document, **self.figures, **slack_fields, **discord_fields})


def quote_text(value: object) -> str:
    """Return `value` as a Markdown code span that no receiver reads as markup or a mention."""
    text = "".join(character if character.isprintable() else " " for character in str(value))
    if len(text) > _MAX_QUOTED_LENGTH:
        text = text[:_MAX_QUOTED_LENGTH] + "…"
    return f"`{text.translate(_LOOKALIKES)}`"

"""Names that a collection cannot use, because result columns and query parameters do."""

from client_sdk import Collection
from client_sdk.errors import CollectionError

REVISION = "revision"
POOLED = "pooled"  # In DAP mode, a column's value for a batch whose reports differ in it.
# A segment becomes a query parameter and a result column, so it cannot have the name of one.
# This set must never grow, or a file that is already served would be rejected. A new parameter
# needs a name that no segment can have, such as one with a hyphen.
_RESERVED_SEGMENT_NAMES = frozenset(
    {"by", "from", "to", "confidence", "format", "candidates", "attributes", "token"}
    | {"versus_from", "versus_to", "period", REVISION, "attribute", "value", "reports"}
    | {"devices", "estimate", "unbiased", "stderr", "low", "high", "provisional", "suspect"}
)


def check_names(collection: Collection) -> None:
    """Raise CollectionError if an attribute, a segment or a split value has a reserved name."""
    keys = [f"attributes.{name}" for name in collection.attributes if name.casefold() == REVISION]
    keys += [
        f"segments.{n}" for n in collection.segments if n.casefold() in _RESERVED_SEGMENT_NAMES
    ]
    if keys:
        raise CollectionError(
            f"`{keys[0]}` clashes with a column or a query parameter of the results; rename it"
        )
    for name in collection.helper.split if collection.helper else ():
        if POOLED in collection.segments[name]:
            raise CollectionError(
                f'`segments.{name}` lists "{POOLED}", which results use for small segments that '
                "are counted together; rename it, or take the segment out of `helper.split`"
            )

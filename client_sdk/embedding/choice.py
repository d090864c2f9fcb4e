"""The user's stored choice: one file for each tool, which lists what the consent covers."""

import json
import os
import re
from collections.abc import Iterable, Sequence

from ..collection.collection import Collection
from ..device.state_machine import Device
from ..runtime.environment import get_state_directory
from ..typing_shim import NamedTuple, Self


class Choice(NamedTuple):
    """The content of the choice file, except its aliases. The field names are the format."""

    questions: dict[str, list[str]]  # By agreed collection: the attributes that were announced.
    refused: bool = False  # Whether the user has said no, after which there is no prompt.
    timeout_time: float = 0  # When a prompt last timed out.

    def get_consent(self, collection: Collection) -> bool | None:
        if collection.name in self.questions:
            return True
        return False if self.refused else None

    def list_new_questions(self, collection: Collection) -> list[str]:
        """Return the descriptions of the attributes that an agreed collection has gained."""
        announced = self.questions.get(collection.name, collection.attributes)
        attributes = collection.attributes.items()
        return [attribute.description for name, attribute in attributes if name not in announced]

    def add_collections(self, collections: Iterable[Collection]) -> Self:
        """Return a choice that also covers `collections`, with all of their attributes."""
        questions = dict(self.questions)
        for collection in collections:
            announced = questions.get(collection.name, ())
            questions[collection.name] = sorted({*announced, *collection.attributes})
        return self._replace(questions=questions)


def get_choice_path(command: str, state_dir: str | os.PathLike[str] | None) -> str:
    """Name the file after `command`, which outlives any collection. No collection name has "@"."""
    name = "@" + "-".join(re.findall(r"\w+", command))[:60]
    return os.path.join(get_state_directory(state_dir, name), f"{name}.choice")


class ChoiceStore:
    """Reads and writes a tool's choice file.

    The file lists as `aliases` each command and collection name that it was used with. Any one of
    them finds it, so a release may reword its command or replace its collections.

    SDK 0.2.0 stored "on" or "off" in one file for each collection. Those that exist are imported,
    and kept up to date, since an earlier release of the tool may still be installed.
    """

    def __init__(self, path: str, devices: Sequence[Device]) -> None:
        self._host = devices[0].host
        self._aliases = {os.path.basename(path), *(device.collection.name for device in devices)}
        self._path = self._find_file(path)
        self._legacy_paths = {
            device.collection: device.path.removesuffix(".sqlite") + ".choice" for device in devices
        }

    def can_save(self) -> bool:
        return self._host.can_write_file(self._path)

    def update_file(self) -> None:
        """Add new aliases, and what only the files of SDK 0.2.0 hold. Raises OSError.

        It reads the file once, so that a concurrent change is not mistaken for an outdated file.
        """
        stored, aliases = self._read_file(self._path)
        choice = self._merge_legacy_files(stored)
        if choice != stored or (aliases and not self._aliases <= aliases):
            self.save_choice(choice)

    def load_choice(self) -> Choice:
        return self._merge_legacy_files(self._read_file(self._path)[0])

    def save_choice(self, choice: Choice) -> None:
        """Raises OSError if a file can't be written."""
        for collection, path in self._legacy_paths.items():
            if self._host.read_file(path) is not None:
                consent = choice.get_consent(collection)
                self._host.write_file(path, {True: "on\n", False: "off\n", None: ""}[consent])
        aliases = sorted(self._aliases | self._read_file(self._path)[1])
        self._host.write_file(self._path, json.dumps(choice._asdict() | {"aliases": aliases}))

    def _merge_legacy_files(self, stored: Choice) -> Choice:
        choice = stored
        for collection, path in self._legacy_paths.items():
            text = (self._host.read_file(path) or "").strip()
            if text == "on" and stored.get_consent(collection) is None:
                choice = choice.add_collections([collection])
            elif text == "off":
                questions = {k: v for k, v in choice.questions.items() if k != collection.name}
                choice = choice._replace(questions=questions, refused=True)
        return choice

    def _find_file(self, default_path: str) -> str:
        if self._host.read_file(default_path) is None:
            for path in self._host.list_files(os.path.dirname(default_path)):
                if path.endswith(".choice") and self._aliases & self._read_file(path)[1]:
                    return path
        return default_path

    def _read_file(self, path: str) -> tuple[Choice, set[str]]:
        """Return the choice and its aliases. A missing or corrupt file leaves telemetry off."""
        try:
            fields = json.loads(self._host.read_file(path) or "")
            questions = {name: list(names) for name, names in fields["questions"].items()}
            choice = Choice(questions, bool(fields["refused"]), float(fields["timeout_time"]))
            return choice, set(map(str, fields["aliases"]))
        except (ValueError, TypeError, KeyError, AttributeError):
            return Choice({}), set()

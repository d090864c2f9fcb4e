"""Applies the stored choice to a tool's devices, and asks the user about what it does not cover."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress

from ..collection.collection import Collection
from ..collection.composition import compute_joint_epsilon
from ..collection.schedule import SECONDS_PER_DAY
from ..device.state_machine import Device, DeviceState
from ..device.status import build_preview
from ..privacy.attribute_types.base import PART_SEPARATOR
from ..runtime.threads import call_locked
from .choice import Choice, ChoiceStore

# After a prompt has timed out there is none for this long, so an unattended terminal waits once.
PROMPT_BACKOFF_SECONDS = 7 * SECONDS_PER_DAY


class ConsentManager:
    """The consent of one tool. `command` is what users type to change it."""

    def __init__(self, devices: Sequence[Device], choice_path: str, command: str) -> None:
        self._devices, self._store = devices, ChoiceStore(choice_path, devices)
        self._footer = f"To read more, or change your mind: {command} explain|on|off"

    def load_choice(self) -> None:
        """Give each device its stored consent, without sending anything."""
        choice = self._store.load_choice()
        for device in self._devices:
            call_locked(device.load_consent, choice.get_consent(device.collection))

    def start_devices(self, *, may_interrupt: bool) -> None:
        """Apply the stored choice. If `may_interrupt`, show any notice or prompt that is due."""
        choice = self._store.load_choice()
        for device in self._devices:
            call_locked(device.set_consent, choice.get_consent(device.collection))
        if all(device.state is not DeviceState.DISABLED for device in self._devices):
            with suppress(OSError):
                call_locked(self._store.update_file)
        if may_interrupt:
            self._announce_new_questions(choice)
            self._prompt_for_new_collections(choice)

    def store_consent(self, consent: bool | None) -> str | None:
        """Store a choice for all collections. Return an error message if that failed."""
        if not consent:
            return self._save_choice(Choice({}, refused=consent is False))
        choice = self._store.load_choice()._replace(refused=False)
        return self._save_choice(choice.add_collections(d.collection for d in self._devices))

    def format_summary(self) -> str:
        """Describe the collections that have not ended, with their joint ε."""
        from ..collection.consent_text import format_summary

        devices = [device for device in self._devices if not device.has_ended()] or self._devices
        return format_summary([device.collection for device in devices])

    def format_explanation(self) -> str:
        from ..collection.consent_text import format_explanation

        sections = [_wrap_text(format_explanation([device.collection for device in self._devices]))]
        for device in self._devices:
            preview = build_preview(device.collection, call_locked(device.get_segments))
            sample = json.dumps(preview, indent=2, ensure_ascii=False)
            # A set-valued answer is one long string, which can then wrap between its parts.
            sample = _wrap_text(sample.replace(PART_SEPARATOR, f" {PART_SEPARATOR} "))
            sections.append(f"A report of made-up answers, for {device.collection.name}:\n{sample}")
        return "\n\n".join(sections)

    def _announce_new_questions(self, choice: Choice) -> None:
        collections = [d.collection for d in self._devices if d.state is DeviceState.ON]
        questions = [text for item in collections for text in choice.list_new_questions(item)]
        if not questions or not self._devices[0].host.is_interactive():
            return
        if not self._save_choice(choice.add_collections(collections)):
            from textwrap import fill

            notice = f"This tool's reports now also ask: {'; '.join(dict.fromkeys(questions))}."
            with suppress(OSError, ValueError):
                print(fill(notice, 80), self._footer, sep="\n", file=sys.stderr)

    def _prompt_for_new_collections(self, choice: Choice) -> None:
        devices = [
            device
            for device in self._devices
            if device.state is DeviceState.UNASKED and not device.has_ended()
        ]
        if not (devices and devices[0].host.is_interactive() and self._store.can_save()):
            return
        now = devices[0].get_time()
        if 0 <= now - choice.timeout_time < PROMPT_BACKOFF_SECONDS:
            return
        from .prompt import prompt_for_consent

        collections = [device.collection for device in devices]
        try:
            consent = prompt_for_consent(
                self._format_introduction(collections), self.format_explanation
            )
        except TimeoutError:
            self._save_choice(self._store.load_choice()._replace(timeout_time=now))
            return
        if consent is None:
            return
        choice = self._store.load_choice()._replace(refused=not consent)
        if error_message := self._save_choice(
            choice.add_collections(collections if consent else ())
        ):
            devices[0].warn_once(error_message)
        for device in devices:
            call_locked(device.set_consent, consent, True)

    def _format_introduction(self, new_collections: Sequence[Collection]) -> str:
        from ..collection.consent_text import format_summary

        lines = ["This tool can send its makers reports on how it is used."]
        if agreed := [device.collection for device in self._devices if device.consent]:
            epsilon = compute_joint_epsilon([*agreed, *new_collections])
            lines = [
                f"This tool can send further reports. With those you agreed to, ε = {epsilon:.5g}."
            ]
        return "\n".join([*lines, format_summary(new_collections), self._footer])

    def _save_choice(self, choice: Choice) -> str | None:
        try:
            call_locked(self._store.save_choice, choice)
        except OSError as error:
            return f"the choice could not be stored: {error}"
        return None


def _wrap_text(text: str) -> str:
    return "\n".join(map(_wrap_line, text.splitlines()))


def _wrap_line(line: str) -> str:
    """Wrap at spaces to fit an 80-column terminal, with a hanging indent for a list item."""
    from textwrap import fill

    indent = " " * (len(line) - len(line.lstrip(" -")))
    return fill(line, 79, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)

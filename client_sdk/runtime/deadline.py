"""The time limit of one upload.

It depends only on the network, and exit waits for it. A server that withholds its reply therefore
learns nothing about how long the process runs.
"""

import threading
import time

_MAX_TOTAL_SECONDS = 5.0
# After the deadline, the upload's thread still closes the socket and commits the outcome. If exit
# preempted that, a late close or a retry would tell the server that the run was short.
_EXIT_GRACE_SECONDS = 1.0


class UploadDeadline:
    """Gives each stage of an upload `stage_timeout` seconds: connection, handshake and reply.

    A slow link completes stage after stage, while a hung server uses the timeout only once. The
    connection may stay open for `min_timeout` in any case, but exit does not wait for that.
    """

    def __init__(self, stage_timeout: float, min_timeout: float = 0) -> None:
        now = time.monotonic()
        self._stage_timeout, self._stage_end_time = stage_timeout, now + stage_timeout
        self._min_end_time = now + min_timeout
        self._max_end_time = now + max(stage_timeout, _MAX_TOTAL_SECONDS)

    def start_stage(self) -> None:
        """Restart the stage timeout. Raises TimeoutError if the deadline has passed."""
        if self.get_remaining_seconds() <= 0:
            raise TimeoutError("the upload's deadline passed")
        self._stage_end_time = min(time.monotonic() + self._stage_timeout, self._max_end_time)

    def get_remaining_seconds(self, *, is_exiting: bool = False) -> float:
        if is_exiting:
            return self._stage_end_time + _EXIT_GRACE_SECONDS - time.monotonic()
        return max(self._stage_end_time, self._min_end_time) - time.monotonic()

    def wait_for_event(self, event: threading.Event, *, is_exiting: bool = False) -> None:
        """Block until `event` is set or the deadline passes."""
        while (timeout := self.get_remaining_seconds(is_exiting=is_exiting)) > 0:
            if event.wait(timeout):
                return

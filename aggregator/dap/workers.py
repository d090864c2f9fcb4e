"""Worker processes that spread a job over the cores. Run as a module, this is the worker.

Threads would not help, since preparation holds the GIL for most of its time. Unlike those of
`multiprocessing`, these workers do not import the host's main module, and exit if it is killed.
"""

import atexit
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import batched
from typing import IO, Any, cast

import msgspec

_MAX_WORKER_COUNT = 4  # With more, the serial part of a job dominates.
_IDLE_TIMEOUT_SECONDS = 60
_JOB_TIMEOUT_SECONDS = 60  # Half of the leader's timeout, so that the job can run again within it.
_WORKER_ENVIRONMENT = frozendict(
    OPENBLAS_NUM_THREADS="1",  # A worker has one core, on which more threads would only spin.
    # glibc would return each temporary array to the kernel, and page faults would take a third
    # of the time.
    MALLOC_MMAP_THRESHOLD_=str(32 << 20),
    MALLOC_TOP_PAD_=str(32 << 20),
)

logger = logging.getLogger("twocoins")


def map_chunks[T, R](function: Callable[[Sequence[T]], R], items: Sequence[T]) -> list[R]:
    """Split `items` into one chunk per core, and return the result of `function` on each.

    `function` must be picklable and have no side effect: if a worker fails or hangs, it runs again
    here. `items` must be of one type that msgspec can encode.
    """
    worker_count = min(os.process_cpu_count() or 1, _MAX_WORKER_COUNT)
    if worker_count > 1 and sys.executable:  # An embedded interpreter may have no executable.
        chunks = list(batched(items, -(-len(items) // worker_count), strict=False))
        try:
            return _get_pool(os.getpid()).map_chunks(function, chunks)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            logger.warning("a worker process failed, so its job runs on one core: %r", error)
    return [function(items)]


class _Worker:
    """A child process that answers each pickled call on stdin with a pickled result on stdout."""

    def __init__(self) -> None:
        import_path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _WORKER_ENVIRONMENT | {"PYTHONPATH": import_path},
            start_new_session=True,  # Ctrl+C is for the server, which then stops its workers.
        )

    def submit_chunk[T](
        self, function: Callable[[Sequence[T]], object], chunk: Sequence[T]
    ) -> None:
        # Pickling named tuples calls Python code for each, which would delay every worker.
        call = function, type(chunk[0]), msgspec.msgpack.encode(chunk)
        _send_object(call, cast(IO[bytes], self._process.stdin))

    def read_result(self) -> Any:
        return pickle.load(cast(IO[bytes], self._process.stdout))

    def kill(self) -> None:
        self._process.kill()

    def stop(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self.kill()


class _WorkerPool:
    """Runs one job at a time. Workers start on demand, and stop when idle."""

    def __init__(self) -> None:
        self._workers: list[_Worker] = []
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        atexit.register(self._stop_workers)

    def map_chunks[T, R](
        self, function: Callable[[Sequence[T]], R], chunks: Sequence[Sequence[T]]
    ) -> list[R]:
        with self._lock:
            try:
                self._restart_timer(_JOB_TIMEOUT_SECONDS, self._kill_workers)
                while len(self._workers) < len(chunks):
                    self._workers.append(_Worker())
                for worker, chunk in zip(self._workers, chunks, strict=False):
                    worker.submit_chunk(function, chunk)
                return [worker.read_result() for worker in self._workers[: len(chunks)]]
            except BaseException:
                self._stop_workers()  # An unread result would be taken for the next job's.
                raise
            finally:
                self._restart_timer(_IDLE_TIMEOUT_SECONDS, self._stop_workers)

    def _restart_timer(self, timeout_seconds: float, callback: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(timeout_seconds, callback)
        self._timer.daemon = True
        self._timer.start()

    def _kill_workers(self) -> None:
        """Make a blocked `map_chunks` fail. It holds the lock."""
        for worker in self._workers.copy():
            worker.kill()

    def _stop_workers(self) -> None:
        with self._lock:
            while self._workers:
                self._workers.pop().stop()


@cache
def _get_pool(process_id: int) -> _WorkerPool:
    """Keyed by `process_id`, because a forked child must not use its parent's workers."""
    return _WorkerPool()


def _send_object(value: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(value))
    pipe.flush()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, item_type, encoded_chunk = pickle.load(sys.stdin.buffer)
            chunk = msgspec.msgpack.decode(encoded_chunk, type=list[item_type])  # type: ignore[valid-type]
            _send_object(function(chunk), sys.stdout.buffer)

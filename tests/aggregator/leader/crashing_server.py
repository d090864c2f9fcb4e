"""`python crashing_server.py LOG KILL_POINTS COMMAND…` runs a server, killed at each point in turn.

A kill point names a storage method. The kill comes just before or just after the commit of the
next transaction that calls it. Each run is a fork, which avoids starting Python again. The first
line of output is the port, which this process reserves for all runs.

Noise is replaced by a marker of the server and the run, so a total shows which draws it contains.
Every aggregate result that the leader computes is logged, whether or not it is stored.
"""

import json
import os
import signal
import socket
import sys
import threading
from contextlib import contextmanager
from importlib import import_module

from aggregator.helper import aggregation, store
from aggregator.leader import aggregation_driver, helper_client, vdaf
from aggregator.storage.databases import Database
from aggregator.storage.leader_state import LeaderStateTable
from aggregator.storage.queues import ReportQueues
from twocoins.__main__ import main

log_path, kill_points, *command = sys.argv[1:]
IS_HELPER = command[0] == "helper"


def log_event(**event):
    with open(log_path, "a") as file:
        file.write(json.dumps(event) + "\n")


def install_kill_point(kill_point):
    kill_phase, method_name = kill_point.split(":")
    classes = [store.HelperTransaction] if IS_HELPER else [ReportQueues, LeaderStateTable]
    [owner] = [cls for cls in classes if hasattr(cls, method_name)]
    method, begin_transaction = getattr(owner, method_name), Database.begin_transaction
    thread_state = threading.local()

    def record_call(*arguments, **options):
        thread_state.was_called = True
        return method(*arguments, **options)

    def kill_if_due(phase):
        if phase == kill_phase and getattr(thread_state, "was_called", False):
            log_event(kill_point=kill_point)
            os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def begin_fatal_transaction(*arguments, **options):
        with begin_transaction(*arguments, **options):
            yield
            kill_if_due("before")
        kill_if_due("after")

    setattr(owner, method_name, record_call)
    Database.begin_transaction = begin_fatal_transaction


def run_server(run_index, kill_point, port):
    def unshard_and_log(self, batch, helper_share, unshard=vdaf.LeaderVdaf.unshard):
        aggregate_result = unshard(self, batch, helper_share)
        log_event(aggregate_result=aggregate_result)
        return aggregate_result

    marker = (100 + run_index) * (10**9 if IS_HELPER else 10**4)
    vdaf.sample_noise = aggregation.sample_noise = lambda noise, count: [marker] * count
    vdaf.LeaderVdaf.unshard, aggregation_driver.MAX_JOB_REPORTS = unshard_and_log, 30
    helper_client.RETRY_DELAYS_SECONDS = ()
    if kill_point:
        install_kill_point(kill_point)
    sys.argv[1:] = [*command, "--port", str(port)]
    main()


# Import before forking what each run would otherwise import at start-up.
import_module("psycopg" if "postgresql:" in " ".join(command) else "sqlite_utils")
import_module("aggregator.helper.web" if IS_HELPER else "aggregator.app")
for module in "aggregator.leader.leader", "aggregator.web.server", "twocoins.cli", "uvloop":
    import_module(module)

with socket.socket() as reservation:  # Bound but not listening, so that each run can bind it too.
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _, port = reservation.getsockname()
    print(port, flush=True)
    for run_index, kill_point in enumerate([*kill_points.split(","), None]):
        if not os.fork():
            run_server(run_index, kill_point, port)
        if os.wait()[1] != signal.SIGKILL:
            sys.exit("the server exited before its kill point")

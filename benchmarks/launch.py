"""`launch.py OUTPUT COMMAND...` prints a command's duration in seconds and peak memory in bytes.

Linux includes the parent's memory in a child's peak, so the parent must be this minimal process.
"""

import os
import sys
import time

output_path, *command = sys.argv[1:]
redirect = (os.POSIX_SPAWN_OPEN, 1, output_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
start_time = time.perf_counter()
pid = os.posix_spawn(command[0], command, os.environ, file_actions=[redirect])
_, status, usage = os.wait4(pid, 0)
print(time.perf_counter() - start_time, usage.ru_maxrss * 1024)
sys.exit(os.waitstatus_to_exitcode(status))

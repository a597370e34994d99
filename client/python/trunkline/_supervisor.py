"""Runs a private service until standard input closes, and restarts it if it is killed.

    python _supervisor.py DIRECTORY EXIT_DELAY COMMAND...

It prints the service's announcement, and removes DIRECTORY at the end. It imports nothing from
the package, as it lives as long as the job.
"""

import json
import os
import select
import shutil
import subprocess
import sys
import time

RESTART_DELAY = 0.05


def _supervise(command: list[str], exit_delay: float) -> None:
    is_first_start = True
    while True:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as service:
            assert service.stdout is not None
            announcement = service.stdout.readline()
            if announcement and is_first_start:
                is_first_start = False
                os.write(sys.stdout.fileno(), announcement)
                # The endpoints' addresses contain the port.
                if peer_address := json.loads(announcement)["peer_address"]:
                    command += ["--set", f"peer_listen={peer_address}"]
            ready_files, _, _ = select.select([sys.stdin, service.stdout], [], [])
            if sys.stdin in ready_files:
                # Other nodes learn only from this service how its last ranks have ended.
                time.sleep(exit_delay)
                return
        if not announcement and (is_first_start or service.returncode > 0):
            return
        print("trunkline: restarting the private service", file=sys.stderr, flush=True)
        time.sleep(RESTART_DELAY)


if __name__ == "__main__":
    try:
        _supervise(sys.argv[3:], float(sys.argv[2]))
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)

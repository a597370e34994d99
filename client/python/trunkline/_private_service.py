"""Private services, for nodes that run none.

Each lives in a directory of its own, and until no process has the FIFO there open. So it outlives
the rank that started it.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .errors import ServiceNotRunningError

# How long a service with a peer port outlives its last rank, in seconds.
EXIT_DELAY = 2.0

_supervisors: list[subprocess.Popen[bytes]] = []


def find_command() -> str:
    """Returns the `trunkline` command that was installed with this package, or else from PATH."""
    for distribution in importlib.metadata.distributions(name="trunkline"):
        for file in distribution.files or []:
            if file.name == "trunkline" and os.access(str(file.locate()), os.X_OK):
                return os.path.normpath(str(file.locate()))
    command = shutil.which("trunkline")
    if command is None:
        raise ServiceNotRunningError(
            "no Trunkline service is running, and the trunkline command is not in PATH"
        )
    return command


def generate_key() -> str:
    """Returns the text of a new cluster key."""
    with tempfile.TemporaryDirectory() as directory:
        key_file = Path(directory, "cluster.key")
        subprocess.run([find_command(), "keygen", key_file], check=True, capture_output=True)
        return key_file.read_text()


def get_socket(directory: Path) -> Path:
    return directory / "socket"


def retain_service(directory: Path) -> None:
    """Keeps the service in `directory` running until this process exits."""
    os.open(directory / "users", os.O_RDWR)


def start_service(key: str | None) -> Path:
    """Starts and retains a service, and returns its directory. With a `key` it has a peer port."""
    command = [find_command(), "serve", "--config", os.devnull]
    directory = Path(tempfile.mkdtemp(prefix="trunkline-"))
    key_file = directory / "cluster.key"
    if key is not None:
        key_file.touch(mode=0o600)
        key_file.write_text(key)
    command += ["--announce", "--until-stdin-closes", "--socket", str(get_socket(directory))]
    settings = [f"key_file={key_file}", "peer_listen=[::]:0", "metrics_listen=off"]
    for setting in [*settings, "log_level=error"]:
        command += ["--set", setting]
    os.mkfifo(directory / "users")
    retain_service(directory)
    script = Path(__file__).with_name("_supervisor.py")
    exit_delay = 0 if key is None else EXIT_DELAY
    with open(directory / "users", "rb") as users:
        supervisor = subprocess.Popen(
            [sys.executable, "-I", "-S", script, directory, str(exit_delay), *command],
            stdin=users,
            stdout=subprocess.PIPE,
            # It must not report to systemd in the name of a unit that runs the job.
            env={name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"},
            # Launchers end a rank by signalling its process group.
            start_new_session=True,
        )
    _supervisors.append(supervisor)
    assert supervisor.stdout is not None
    with supervisor.stdout:
        if not supervisor.stdout.readline():
            raise ServiceNotRunningError("the private service failed to start; see standard error")
    return directory

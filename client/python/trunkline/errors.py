"""The exceptions that Trunkline raises. All derive from `Error`, which is a `RuntimeError`."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._native import Status


class Retry(enum.Enum):
    """Whether a call that has failed can succeed if it is made again."""

    NEVER = enum.auto()
    LATER = enum.auto()
    AFTER_RECONNECT = enum.auto()
    WITH_NEW_ENDPOINT = enum.auto()


class Error(RuntimeError):
    """A call or an operation failed."""

    retry: Retry = Retry.NEVER


class ServiceError(Error):
    """The node's service cannot be used."""


class ServiceNotRunningError(ServiceError):
    """Nothing listens on the service's socket."""


class ServicePermissionError(ServiceError):
    """This user may not open the service's socket."""


class IncompatibleVersionError(ServiceError):
    """The service has another format version than this package."""


class ServiceRefusedError(ServiceError):
    """The service refused a request, for example because of a quota or a drain."""


class ServiceLostError(ServiceError):
    """The service ended, and none replaced it within `restart_timeout`."""


class LaunchError(Error):
    """The launcher's environment variables do not describe a job."""


class JobNotStartedError(Error):
    """The job's ranks did not all join."""


class NameNotFoundError(Error, LookupError):
    """No endpoint has published the name."""


class PeerError(Error):
    """The operation depends on `peer`, which is gone."""

    peer: int


class PeerLeftError(PeerError):
    """The peer has closed its endpoint."""


class PeerDiedError(PeerError):
    """The peer ended without closing its endpoint."""


class PeerUnreachableError(PeerError):
    """The peer cannot be reached or was disconnected. It may be alive."""


class OtherUserError(PeerError):
    """The peer belongs to another user."""


class NoSendersError(Error):
    """A receive from any source cannot match, as every other rank has left."""


class TruncatedError(Error):
    """A message was longer than its buffer. `status` has its full length."""

    status: Status


class MismatchError(Error):
    """The ranks did not all make the same call of a collective. The group is still usable."""


class OperationCancelledError(Error):
    """The operation was cancelled."""


class OperationTimeoutError(Error, TimeoutError):
    """The call's `timeout` has passed."""


class AccessError(Error):
    """A put, get or atomic was not executed."""


class InvalidArgumentError(Error, ValueError):
    """An argument is invalid, or exceeds a limit."""


class ClosedError(Error):
    """The endpoint has been closed or aborted."""


class ForkedError(Error):
    """The endpoint belongs to the process that this one was forked from."""


class SystemCallError(Error):
    """A system call failed."""

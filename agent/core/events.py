"""What goes into the agent's core and what comes out, besides the messages of `model.agent_messages`."""

from dataclasses import dataclass

from evenhand.model.agent_messages import Forget, KillLaunch, Launch, Leave, Register, Registered
from evenhand.model.events import Closed
from evenhand.model.tasks import TaskUpdate


@dataclass(frozen=True, slots=True)
class Exited:
    """How the main process ended. `killed` says that it was still running when a kill order reached it.

    `interruption` is a signal that the supervisor got while it was running, and so ended it for.
    """

    exit_code: int | None = None
    signal: int | None = None
    killed: bool = False
    interruption: int | None = None


@dataclass(frozen=True, slots=True)
class StartFailed:
    message: str
    exit_code: int


@dataclass(frozen=True, slots=True)
class NeverStarted:
    """A kill came first."""


@dataclass(frozen=True, slots=True)
class SupervisorLost:
    message: str


Outcome = Exited | StartFailed | NeverStarted | SupervisorLost


@dataclass(frozen=True, slots=True)
class Connected:
    """A new stream to the master is open. However it ends, Closed follows; a broken one's code is UNAVAILABLE."""


@dataclass(frozen=True, slots=True)
class ProcessStarted:
    launch_id: str


@dataclass(frozen=True, slots=True)
class ProcessEnded:
    """The whole tree is gone. Every StartProcess is answered by exactly one."""

    launch_id: str
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Stop:
    pass


@dataclass(frozen=True, slots=True)
class LogsQuiet:
    """Followers have had their chance to read the last output, so a lingering core may leave."""


@dataclass(frozen=True, slots=True)
class StartProcess:
    launch: Launch
    gpu_devices: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class KillProcess:
    launch_id: str
    grace_seconds: float


Order = Registered | Launch | KillLaunch | Forget | Closed
Event = Order | Connected | ProcessStarted | ProcessEnded | Stop | LogsQuiet
# Register, TaskUpdate and Leave are to be sent on the open stream, in order.
Effect = Register | TaskUpdate | Leave | StartProcess | KillProcess

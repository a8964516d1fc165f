"""The agent's decisions, with no I/O: an event and the time go in, effects come out."""

from evenhand.agent.core.events import (
    Connected,
    Effect,
    Event,
    Exited,
    KillProcess,
    LogsQuiet,
    NeverStarted,
    Outcome,
    ProcessEnded,
    ProcessStarted,
    StartFailed,
    StartProcess,
    Stop,
    SupervisorLost,
)
from evenhand.agent.core.state import STOP_GRACE_SECONDS, AgentCore, is_launch_id

__all__ = [
    "STOP_GRACE_SECONDS",
    "AgentCore",
    "Connected",
    "Effect",
    "Event",
    "Exited",
    "KillProcess",
    "LogsQuiet",
    "NeverStarted",
    "Outcome",
    "ProcessEnded",
    "ProcessStarted",
    "StartFailed",
    "StartProcess",
    "Stop",
    "SupervisorLost",
    "is_launch_id",
]

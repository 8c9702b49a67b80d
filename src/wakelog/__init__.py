"""wakelog: the system of record for AI-agent workflows."""

from wakelog.engine.calls.children import child
from wakelog.engine.calls.concurrency import parallel, pipeline, race
from wakelog.engine.calls.context import current, emit, spend
from wakelog.engine.calls.draws import patched, random, spent, uuid
from wakelog.engine.calls.signals import receive
from wakelog.engine.calls.step_definition import step
from wakelog.engine.calls.timers import now, sleep
from wakelog.engine.plan import Plan
from wakelog.engine.run import Event, Progress, Run
from wakelog.engine.workflow.definition import Workflow, workflow
from wakelog.model.budget import Budget
from wakelog.model.errors import (
    Blocked,
    Busy,
    Conflict,
    Expired,
    NondeterminismError,
    NotFinished,
    NotFound,
    Refusal,
    StepError,
    StepTimeout,
    StorageError,
    UnreadableValue,
    UnstorableValue,
    UsageError,
    WakelogError,
)
from wakelog.model.values import register
from wakelog.store import Store, open

__all__ = [
    "Blocked",
    "Budget",
    "Busy",
    "Conflict",
    "Event",
    "Expired",
    "NondeterminismError",
    "NotFinished",
    "NotFound",
    "Plan",
    "Progress",
    "Refusal",
    "Run",
    "StepError",
    "StepTimeout",
    "StorageError",
    "Store",
    "UnreadableValue",
    "UnstorableValue",
    "UsageError",
    "WakelogError",
    "Workflow",
    "child",
    "current",
    "emit",
    "now",
    "open",
    "parallel",
    "patched",
    "pipeline",
    "race",
    "random",
    "receive",
    "register",
    "sleep",
    "spend",
    "spent",
    "step",
    "uuid",
    "workflow",
]

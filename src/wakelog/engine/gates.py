"""Conditions that a branch's live attempts must pass: a grant, or an `unchanged` block."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wakelog.engine.execution import Execution
    from wakelog.engine.waits import Wait


class Gate:
    """It belongs to the run that set it, and also covers that run's children."""

    async def obstacle(self) -> "Wait | Exception | None":
        """What an attempt must wait for, or fail with, instead of starting."""
        raise NotImplementedError

    def grant(self) -> str | None:
        """The id of the approval that lets the attempt start."""
        return None

    async def still_holds(self, asking: "Execution") -> bool:
        """The last look, once the attempt's start is committed."""
        return True

    async def after_attempt(self) -> None: ...

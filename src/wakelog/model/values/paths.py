"""Saying where in a value the trouble is."""


class Trouble(Exception):
    """Raised at the bad spot; each container it passes on the way out adds its own step."""

    def __init__(self, why: str) -> None:
        self.why = why
        self._steps: list[str] = []

    def at_key(self, key: object) -> "Trouble":
        self._steps.append(f"[{key!r:.40}]")
        return self

    def at_field(self, name: str) -> "Trouble":
        self._steps.append(f".{name}")
        return self

    def path(self, root: str) -> str:
        steps = self._steps[::-1]
        shown = steps if len(steps) <= 12 else [*steps[:8], "…", *steps[-3:]]
        return (root + "".join(shown)).removeprefix(".")

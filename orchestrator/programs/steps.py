"""The steps of a trial's journal, which only rise, from those of the code, which may not."""


class Steps:
    """Each time that the code's count starts again is a lap, which is put after the one before."""

    def __init__(self, metric: str, start: int = 0) -> None:
        """`start` is the step that the code is known to go on from."""
        self._metric, self._start = metric, start
        self.latest: dict[str, int] = {}
        """The journal's step of each metric, in this attempt."""
        self._given: dict[str, int] = {}
        """The code's step of each metric, in that metric's lap."""
        self._laps: dict[str, int] = {}
        self._offsets = [0]
        self._lap = 0
        """The lap of the current fit."""

    def given(self, name: str) -> int | None:
        return self._given.get(name) if self._laps.get(name, 0) >= self._lap else None

    def start_again(self) -> None:
        """A new fit begins, with a count of its own."""
        self._lap += 1

    def of_validation(self, given: int | None) -> int:
        previous = self.latest.get(self._metric)
        if given is None:
            return self._start + 1 if previous is None else previous + 1
        step = self._place(self._metric, given, self._lap)
        return step if previous is None else max(step, previous + 1)

    def of_other(self, name: str, given: int | None) -> int:
        validated = self.latest.get(self._metric, 0)
        if given is None:
            return max(self.latest.get(name, self._start) + 1, validated)
        previous = self.given(name)
        lap = max(self._laps.get(name, 0), self._lap)
        if previous is not None and given < previous:
            lap += 1
        step = self._place(name, given, lap)
        if lap == self._lap and given == self.given(self._metric):
            return validated  # That may have been moved on, to keep the steps rising.
        return step

    def _place(self, name: str, given: int, lap: int) -> int:
        self._given[name], self._laps[name] = given, lap
        while len(self._offsets) <= lap:
            highest = max(self.latest.values(), default=0)
            self._offsets.append(highest + 1 if given == 0 else highest)
        return self._offsets[lap] + given

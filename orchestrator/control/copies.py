"""Copying a donor's checkpoint into the folder of the member that is to go on from it."""

from orchestrator.errors import StorageError
from orchestrator.runs import layout
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import Copy
from orchestrator.storage import Folder

_MARK = "copied.json"
"""This file in a member's folder names the generation of its last complete copy."""


class Copies:
    """A copy is in the journal before it is made, and is made before any member trains on.

    So after a kill it is either marked as whole, or its donor is as it was.
    """

    def __init__(self, state: JobState, run: Folder) -> None:
        self._state, self._run = state, run
        self._generation = 0
        """All copies up to this generation are known to be made."""

    def make_outstanding(self) -> None:
        if self._generation == self._state.generation:
            return
        for member in self._state.unfinished.values():
            if member.copies and member.copies[-1].generation == self._state.generation:
                folder = layout.trial_folder(self._run, "sweep", member.key)
                try:
                    self._make(member.copies[-1], folder)
                except OSError as error:
                    raise StorageError.of(error, f"Cannot copy a checkpoint to {folder}") from error
        self._generation = self._state.generation

    def _make(self, copy: Copy, target: Folder) -> None:
        if target.exists(_MARK) and target.read_json(_MARK) == copy.generation:
            return
        donor = layout.trial_folder(self._run, "sweep", copy.donor)
        if self._state.runs_program:
            replaced = [layout.AT_BEST, layout.AT_BEST_INDEX]
            folders, files = [layout.FILES, layout.WRITTEN_FILES], [layout.PAUSED]
        else:
            replaced = [layout.BEST, layout.CHECKPOINTS]
            newest = sorted((donor / layout.CHECKPOINTS).folders())[-1:]
            folders = [f"{layout.CHECKPOINTS}/{name}" for name in newest]
            files = [layout.HISTORY]
        for name in (*replaced, *folders, *files):
            target.remove(name)
        names = [f"{part}/{name}" for part in folders for name in (donor / part).files_and_links()]
        donor.copy_together([*names, *filter(donor.exists, files)], target)
        target.sync()
        target.write_json(_MARK, copy.generation)

"""Which of a project's files git ignores."""

import os
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path


def ignored_files(folder: str, files: Iterable[str], repositories: Collection[str]) -> set[str]:
    """Return the files that git ignores. `repositories` are subfolders with their own `.git`.

    Where git cannot tell, every file that lies under a `.gitignore` counts as ignored.
    """
    innermost_first = sorted(repositories, key=len, reverse=True)
    by_repository = defaultdict(list)
    for file in files:
        top = next((r for r in innermost_first if file.startswith(f"{r}/")), folder)
        by_repository[top].append(file)
    nested = [top for top in by_repository if top != folder]
    ignored_whole = _ignored(folder, nested) if nested else set()
    found: set[str] = set()
    for top, own in by_repository.items():
        found |= set(own) if top in ignored_whole else _ignored(top, own)
    return found


def _ignored(top: str, paths: Sequence[str]) -> set[str]:
    if shutil.which("git"):
        found = _check_ignore(top, [top, *paths])
        # A repository that ignores the whole project, such as one of dotfiles, is not its own.
        if found is None or top in found:
            with tempfile.TemporaryDirectory() as empty:
                _git(top, ["init", "--quiet", "--bare", "--template=", empty])
                found = _check_ignore(top, paths, f"--git-dir={empty}", f"--work-tree={top}")
        if found is not None:
            return found
    return {path for path in paths if _is_below_a_gitignore(path)}


def _is_below_a_gitignore(path: str) -> bool:
    return any((folder / ".gitignore").exists() for folder in Path(path).parents)


def _check_ignore(top: str, paths: Sequence[str], *options: str) -> set[str] | None:
    listed = b"\0".join(map(os.fsencode, paths))
    done = _git(top, [*options, "check-ignore", "--stdin", "-z"], listed)
    if done.returncode > 1:
        return None
    return set(map(os.fsdecode, done.stdout.split(b"\0")))


def _git(top: str, words: list[str], stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *words], cwd=top, input=stdin, capture_output=True, check=False)

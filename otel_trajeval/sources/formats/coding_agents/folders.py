"""The folders in which coding agents keep their logs: the files that belong to a session, and those that hold none."""

import os
import re
from pathlib import Path

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_SIDE_FILE = re.compile(
    rf"/(?:sessions-index\.json|subagents/(?:.+/)?agent-[^/]+\.meta\.json|{_UUID}/(?:tool-results|session-memory)/.+"
    r"|\.claude/projects/[^/]+/memory/.+\.md"
    r"|\.gemini/tmp/(?:bin/.+|[^/]+/(?:logs\.json|shell_history|tool[-_]outputs?/.+))"
    r"|\.codex/(?:(?:auth|version|models_cache)\.json|(?:history|session_index)\.jsonl|config\.toml"
    r"|(?:log|skills|shell_snapshots)/.+))\Z"
)
_SESSION = re.compile(rf"{_UUID}\.jsonl")
_PART_OF_ANOTHER = re.compile(r"(?:agent-.+|journal)\.jsonl|trajectory\..+\.json")
_PLAIN_NAME = re.compile(r"\w[\w.@-]{0,200}")


def without_side_files(paths: list[Path]) -> list[Path]:
    """Return a folder's files without the agents' indexes, notes, saved tool output and empty sessions.

    Logs of sub-agents go last, so that their sessions read them first and they are not also runs of their own.
    """
    kept = (path for path in paths if not _is_side_file(path))
    return sorted(kept, key=lambda path: bool(_PART_OF_ANOTHER.fullmatch(path.name)))


def _is_side_file(path: Path) -> bool:
    if _SESSION.fullmatch(path.name):
        try:
            return not path.stat().st_size
        except OSError:
            return False
    return bool(_SIDE_FILE.search(path.absolute().as_posix()))


def files_beside(log: Path | None, pattern: str, name: str | None) -> list[Path]:
    """Return the files that match a glob pattern in a log's folder, where `{}` stands for a name from the log.

    The name is a log's content, so one that is a path or a pattern finds nothing. Neither does a link to elsewhere.
    """
    if log is None or not _PLAIN_NAME.fullmatch(name or ""):
        return []
    folder = os.path.realpath(log.parent)
    found = filter(os.path.isfile, log.parent.glob(pattern.format(name)))
    return sorted(path for path in found if Path(os.path.realpath(path)).is_relative_to(folder))

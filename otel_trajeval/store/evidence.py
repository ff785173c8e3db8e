"""Redacted trajectories, compressed and sealed, under the SHA-256 of their content."""

import hashlib
import sqlite3
from dataclasses import dataclass, replace
from functools import lru_cache

import zstandard

from otel_trajeval.disk.cipher import Cipher
from otel_trajeval.model import ToolDefinition, Trajectory
from otel_trajeval.model.codec import parse
from otel_trajeval.text.jsontext import dumps

# On runs, the default level saves at most 4% more, takes up to twice as long, and slows further on large ones.
_COMPRESSION_LEVEL = 1


@dataclass(frozen=True, slots=True)
class Evidence:
    digest: str
    content: bytes


@dataclass(frozen=True, slots=True)
class Setup:
    """What most runs of an agent share, and so is kept once."""

    system: str
    tools: tuple[ToolDefinition, ...]


def pack(trajectory: Trajectory, cipher: Cipher) -> tuple[Evidence, Evidence]:
    """The run itself and its setup, each compressed and sealed."""
    setup = Setup(trajectory.system, trajectory.tools)
    return _sealed(replace(trajectory, system="", tools=()), cipher), _sealed(setup, cipher)


class EvidenceReader:
    def __init__(self, database: sqlite3.Connection, cipher: Cipher) -> None:
        self._database, self._cipher = database, cipher
        self._decompressor = zstandard.ZstdDecompressor()
        self._setup = lru_cache(maxsize=32)(lambda *evidence: parse(Setup, self._json(*evidence)))

    def trajectory(self, verdict_id: int) -> Trajectory | None:
        """The run that a verdict speaks of, or None if it has since been deleted. Raises ValueError if damaged."""
        row = self._database.execute(
            "SELECT run.digest, run.content, setup.digest, setup.content FROM verdicts"
            " JOIN evidence AS run ON run.digest = trajectory_digest"
            " JOIN evidence AS setup ON setup.digest = setup_digest WHERE id = ?",
            (verdict_id,),
        ).fetchone()
        if row is None:
            return None
        setup = self._setup(*row[2:])
        return replace(parse(Trajectory, self._json(*row[:2])), system=setup.system, tools=setup.tools)

    def _json(self, expected_digest: str, content: bytes) -> bytes:
        try:
            data = self._decompressor.decompress(self._cipher.open(content))
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None
        if hashlib.sha256(data).hexdigest() != expected_digest:
            raise ValueError(f"evidence {expected_digest[:12]} does not match its digest")
        return data


def _sealed(value: object, cipher: Cipher) -> Evidence:
    data = dumps(value).encode()
    return Evidence(hashlib.sha256(data).hexdigest(), cipher.seal(zstandard.compress(data, _COMPRESSION_LEVEL)))

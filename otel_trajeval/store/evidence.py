"""Redacted trajectories, compressed and sealed, under the SHA-256 of their content."""

import sqlite3
from dataclasses import dataclass, replace

import zstandard

from otel_trajeval.disk.cipher import Cipher
from otel_trajeval.model import Trajectory
from otel_trajeval.model.codec import from_json
from otel_trajeval.text.jsontext import digest, dumps, loads


@dataclass(frozen=True, slots=True)
class Evidence:
    digest: str
    content: bytes


def pack(trajectory: Trajectory, cipher: Cipher) -> tuple[Evidence, Evidence]:
    """The run itself, and its setup: the system prompt and tools, which most runs of an agent share."""
    setup = {"system": trajectory.system, "tools": trajectory.tools}
    return _sealed(replace(trajectory, system="", tools=()), cipher), _sealed(setup, cipher)


def load_trajectory(database: sqlite3.Connection, cipher: Cipher, verdict_id: int) -> Trajectory | None:
    """The run that a verdict speaks of, or None if it has since been deleted. Raises ValueError if damaged."""
    row = database.execute(
        "SELECT run.digest, run.content, setup.digest, setup.content FROM verdicts"
        " JOIN evidence AS run ON run.digest = trajectory_digest"
        " JOIN evidence AS setup ON setup.digest = setup_digest WHERE id = ?",
        (verdict_id,),
    ).fetchone()
    if row is None:
        return None
    run, setup = (loads(_text(Evidence(*part), cipher)) for part in (row[:2], row[2:]))
    return from_json(Trajectory, run | setup)


def _sealed(value: object, cipher: Cipher) -> Evidence:
    text = dumps(value)
    return Evidence(digest(text), cipher.seal(zstandard.compress(text.encode())))


def _text(evidence: Evidence, cipher: Cipher) -> str:
    try:
        text = zstandard.decompress(cipher.open(evidence.content)).decode()
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    if digest(text) != evidence.digest:
        raise ValueError(f"evidence {evidence.digest[:12]} does not match its digest")
    return text

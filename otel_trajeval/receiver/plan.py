"""The receiver's settings with their defaults filled in, checked before anything is opened."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from pydantic import SecretStr

from otel_trajeval.disk.places import state_dir
from otel_trajeval.errors import ConfigError
from otel_trajeval.receiver.complaints import logger
from otel_trajeval.receiver.front.access import Access
from otel_trajeval.receiver.front.addresses import Address, listen_address
from otel_trajeval.receiver.front.intake import INSTANCE_HEADER
from otel_trajeval.settings import Settings
from otel_trajeval.traces.envelopes import LOGS, TRACES
from otel_trajeval.traces.sender import Sender
from otel_trajeval.traces.sender.destination import variable


@dataclass(frozen=True)
class Plan:
    settings: Settings
    """Its `forward` is None only if nothing is forwarded."""
    data_dir: Path
    instance: str
    grpc: Address | None
    http: Address | None
    access: Access
    sender: Sender | None
    workers: int


def make_plan(settings: Settings) -> Plan:
    """Raises ConfigError."""
    if settings.delivery == "annotate" and settings.emit == "verdicts":
        raise ConfigError(
            "--delivery annotate writes on the original spans, which --emit verdicts leaves out. Drop one."
        )
    grpc, http = listen_address("--grpc", settings.grpc), listen_address("--http", settings.http)
    addresses = [address for address in (grpc, http) if address]
    if not addresses:
        raise ConfigError("--grpc and --http are both none, so nothing could be received. Give one an address.")
    if grpc and http and grpc.port and grpc.is_reached_at(str(http.ip), http.port):
        raise ConfigError(f"--grpc and --http are both {http}. Give each a port of its own.")
    instance, data_dir = secrets.token_hex(8), settings.data_dir or state_dir()
    sender = _sender(settings, addresses, instance)
    filled = {
        "data_dir": data_dir,
        "forward": str(sender.destination()) if sender else None,
        # With no backend, the verdicts would otherwise be nowhere.
        "store": settings.store or (None if sender else data_dir / "store"),
    }
    workers = settings.workers or min(max(os.cpu_count() or 1, 2), 4)
    access = Access(settings, addresses)
    return Plan(settings.model_copy(update=filled), data_dir, instance, grpc, http, access, sender, workers)


def _sender(settings: Settings, addresses: list[Address], instance: str) -> Sender | None:
    if not (settings.forward or variable(TRACES, "ENDPOINT")):
        return None
    headers = settings.export_headers | {INSTANCE_HEADER: SecretStr(instance)}
    sender = Sender(settings.forward or None, settings.model_copy(update={"export_headers": headers}))
    for backend in (sender.destination(TRACES), sender.destination(LOGS)):
        if own := next((address for address in addresses if address.is_reached_at(backend.host, backend.port)), None):
            if settings.forward:
                raise ConfigError(
                    f"--forward {backend.address}: that is this receiver itself ({own.flag} {own}), so spans would "
                    "go round in a loop. Give your backend's address. If it uses this port, move one of the two."
                )
            # The variable is meant for the applications in this shell.
            logger.info("OTEL_EXPORTER_OTLP_ENDPOINT names this receiver itself, so it is not taken as the backend.")
            return None
    return sender

"""OTLP over gRPC, and gRPC's health service."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from otel_trajeval.receiver.front.addresses import Address
from otel_trajeval.receiver.front.intake import Intake
from otel_trajeval.receiver.front.refusal import Refusal, failing_retryably
from otel_trajeval.settings.receiver import ReceiverSettings
from otel_trajeval.traces.envelopes import LOGS, TRACES, Signal
from otel_trajeval.traces.sender.over_grpc import STATUS_DETAILS

THREADS = 8
"""Also the bound on memory: a message is read only when a thread is free to take it."""
_SIGNALS = {signal.method: signal for signal in (TRACES, LOGS)}
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_OPTIONS = (
    # By default a second server on a taken port starts, and silently gets half of the traffic.
    ("grpc.so_reuseport", 0),
    # A sender that vanished in the middle of a request must not keep its thread.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    # Nor are senders that use keepalive themselves sent away.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)


class GrpcServer:
    def __init__(self, address: Address, intake: Intake, settings: ReceiverSettings) -> None:
        """Takes the port, or raises ConfigError."""
        options = [*_OPTIONS, ("grpc.max_receive_message_length", intake.max_bytes)]
        self._server = grpc.server(ThreadPoolExecutor(THREADS, "grpc"), [_Exports(intake)], options=options)
        self._health = health.HealthServicer(experimental_thread_pool=ThreadPoolExecutor(1, "health"))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        # gRPC does not say why it cannot bind, and a plain socket does.
        address.bind().close()
        try:
            self.address = replace(address, port=self._listen(address, settings))
        except RuntimeError:
            raise address.taken() from None

    def start(self) -> None:
        for service in ("", *(method.split("/")[1] for method in _SIGNALS)):
            self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        self._server.start()

    def stop(self, grace: float) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(grace).wait(grace)

    def _listen(self, address: Address, settings: ReceiverSettings) -> int:
        if not (settings.tls_cert and settings.tls_key):
            return self._server.add_insecure_port(str(address))
        authority = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
        pair = (settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())
        credentials = grpc.ssl_server_credentials([pair], authority, require_client_auth=authority is not None)
        return self._server.add_secure_port(str(address), credentials)


class _Exports(grpc.GenericRpcHandler):
    def __init__(self, intake: Intake) -> None:
        self._intake = intake

    def service(self, handler_call_details: Any) -> Any:
        signal = _SIGNALS.get(handler_call_details.method)
        if signal is None:
            return None
        try:
            self._intake.admit(dict(handler_call_details.invocation_metadata))
        except Refusal as refusal:
            # As a stream's handler it answers without reading the message.
            return grpc.stream_unary_rpc_method_handler(partial(self._turn_away, refusal))
        return grpc.unary_unary_rpc_method_handler(partial(self._export, signal))

    def _export(self, signal: Signal, data: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            with failing_retryably(), self._intake.budget.account() as take:
                take(len(data))
                return bytes(self._intake.take(signal, data).SerializeToString())
        except Refusal as refusal:
            return self._refuse(refusal, context)

    def _turn_away(self, refusal: Refusal, _: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        return self._refuse(refusal, context)

    def _refuse(self, refusal: Refusal, context: grpc.ServicerContext) -> bytes:
        self._intake.note(refusal)
        trailers = [(STATUS_DETAILS, refusal.status.SerializeToString())]
        if refusal.retry_hint:
            # Where the Python SDK looks for it.
            trailers.append(("google.rpc.retryinfo-bin", refusal.retry_hint.SerializeToString()))
        context.set_trailing_metadata(tuple(trailers))
        context.set_code(_CODES[refusal.grpc_code])
        context.set_details(str(refusal))
        return b""

"""Where the receiver listens, and whether a backend's address is one of those."""

import errno
import ipaddress
import socket
from dataclasses import dataclass

from otel_trajeval.errors import ConfigError

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True)
class Address:
    flag: str
    ip: IpAddress
    port: int

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if self.ip.version == 6 else f"{self.ip}:{self.port}"

    def bind(self) -> socket.socket:
        """Raises ConfigError, saying what to do."""
        family = socket.AF_INET6 if self.ip.version == 6 else socket.AF_INET
        try:
            both = family == socket.AF_INET6 and self.ip.is_unspecified and socket.has_dualstack_ipv6()
            return socket.create_server((str(self.ip), self.port), family=family, backlog=1024, dualstack_ipv6=both)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise self.taken() from None
            cause = "permission denied" if error.errno == errno.EACCES else "not an address of this machine"
            raise ConfigError(f"{self.flag} {self}: {cause}. Choose another address.") from None

    def taken(self) -> ConfigError:
        other = Address(self.flag, self.ip, self.port + 10_000 if self.port < 50_000 else self.port - 10_000)
        return ConfigError(
            f"{self.flag} {self}: the port is already in use, perhaps by a Collector, Jaeger or another receiver. "
            f"Stop that, or listen elsewhere with {self.flag} {other} and point your exporters there."
        )

    def is_reached_at(self, host: str, port: int) -> bool:
        if port != self.port:
            return False
        # Connecting to the wildcard address reaches loopback.
        return any(
            ip == self.ip or (ip.is_unspecified and self.ip.is_loopback) or (self.ip.is_unspecified and _is_local(ip))
            for ip in _resolve(host)
        )


def listen_address(flag: str, text: str) -> Address | None:
    """A bare port is on loopback. An empty host, as in `:4317`, is every interface."""
    if text == "none":
        return None
    host, colon, port = text.rpartition(":")
    if not (port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) <= 65535) or "/" in host:
        raise ConfigError(f"{flag} {text}: not an address. Write HOST:PORT, as in 127.0.0.1:4317, or none.")
    found = _resolve(host.strip("[]") or ("0.0.0.0" if colon else "127.0.0.1"))
    if not found:
        raise ConfigError(f"{flag} {text}: the host is unknown. Use an address of this machine.")
    return Address(flag, min(found, key=lambda ip: ip.version), int(port))


def _resolve(host: str) -> list[IpAddress]:
    try:
        found = [ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None)]
    except (OSError, ValueError):
        return []
    return [getattr(ip, "ipv4_mapped", None) or ip for ip in found]


def _is_local(ip: IpAddress) -> bool:
    """Only an address of this machine can be bound."""
    try:
        with socket.socket(socket.AF_INET6 if ip.version == 6 else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((str(ip), 0))
    except OSError:
        return False
    return True

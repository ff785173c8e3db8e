"""The address of a project in a backend, such as `phoenix+http://localhost:6006/shop`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from otel_trajeval.errors import ConfigError

_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


@dataclass(frozen=True, slots=True)
class BackendAddress:
    """A backend's kind, its server, and the project, experiment or service in it."""

    kind: str
    url: str
    """With any path under which the server is mounted, and no final slash."""
    project: str = ""
    options: Mapping[str, str] = field(default_factory=dict)
    """From the query, as in `?otlp=http://localhost:4318`."""

    def __str__(self) -> str:
        return f"{self.kind}+{self.url}/{quote(self.project, safe='')}".rstrip("/")

    @classmethod
    def parse(cls, text: str, *, has_project: bool, options: Collection[str] = ()) -> "BackendAddress":
        """Read an address. The project is the last part of the path, so a slash in its name is written `%2F`.

        Raises:
            ConfigError: The address is malformed. The message does not quote it, since it may hold a password.
        """
        kind, _, url = text.strip().partition("+")
        kind = kind.lower()
        cure = f"Write it as {kind}+http://HOST:PORT{'/NAME' * has_project}, or with https."
        try:
            parts = urlsplit(url)
            is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound:
            raise ConfigError(f"the {kind} address: its scheme, host or port cannot be read. {cure}")
        if "@" in parts.netloc:
            raise ConfigError(f"the {kind} address holds a password. Put it in the backend's own variables instead.")
        given = dict(parse_qsl(parts.query, keep_blank_values=True))
        if parts.fragment or not all(name in options for name in given):
            raise ConfigError(f"the {kind} address has an unknown part after a ? or a #. {cure}")
        path = parts.path.rstrip("/")
        mount, _, project = path.rpartition("/") if has_project else (path, "", "")
        return cls(kind, f"{parts.scheme}://{parts.netloc}{mount}", unquote(project), given)

    def may_have_keys_of(self, url: str) -> bool:
        """Whether a URL's credentials may be sent here. Ports are not compared, since one server has several."""
        if url.strip().lower().startswith("https://") and not self.url.startswith("https://"):
            return False
        try:
            hosts = {urlsplit(each if "://" in each else f"//{each}").hostname for each in (self.url, url.strip())}
        except ValueError:
            return False
        return len(hosts) == 1 or hosts <= set(_LOOPBACK)

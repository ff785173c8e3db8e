"""What each vendor's file provides: the `Backend` class, and the values that its methods return."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from otel_trajeval.backends.address import BackendAddress
from otel_trajeval.backends.http import ApiClient
from otel_trajeval.backends.scores import WriteBack
from otel_trajeval.model import Span
from otel_trajeval.otlp.json import id_from_text
from otel_trajeval.settings import Settings


@dataclass(frozen=True, slots=True)
class ListedTrace:
    """A trace as a backend's search names it."""

    trace_id: str
    """In hex, as in its spans."""
    stamp: str = ""
    """Any text that changes when the trace grows, so that `--follow` need not fetch it to see. Empty if unknown."""
    is_running: bool = False
    """Whether the backend says that it has not ended."""
    spans: tuple[Span, ...] = ()
    """All its spans, if the search gave them. It is then not fetched."""
    end_ns: int | None = None
    """When its last span ended, if the search says."""


@dataclass(frozen=True, slots=True)
class Rating:
    """What a person said of a trace, or of a span in it, as the backend holds it."""

    trace_id: str
    name: str
    value: str | float | bool | None = None
    """The label, or else the score. A thumb is a bool."""
    comment: str = ""
    span_id: str | None = None
    time_ns: int = 0
    """When it was last changed."""


class Backend(ABC):
    """One vendor's API. It never prints, and a request that fails raises `BackendError`.

    An answer of an unexpected shape may raise KeyError, TypeError or the like, which the caller reports.
    """

    title: ClassVar[str]
    """The vendor's name, for messages."""
    project_noun: ClassVar[str] = "project"
    """What the last part of its address is. Empty if the address has none."""
    lists_oldest_first: ClassVar[bool] = True
    options: ClassVar[tuple[str, ...]] = ()
    """The names that the query of its address may have."""
    key_variables: ClassVar[str] = ""
    """The variables that hold its credentials, in words that can follow "Set"."""
    address_variables: ClassVar[tuple[str, ...]] = ()
    """The variables that name the server which the credentials are for. If they name only others, none are sent."""

    def __init__(self, address: BackendAddress, api: ApiClient, settings: Settings) -> None:
        """Keep the arguments. No request is made until a method is called."""
        self.address, self.api, self.settings = address, api, settings

    @staticmethod
    def headers(environment: Mapping[str, str]) -> dict[str, str]:
        """Return the headers that carry the credentials in the vendor's own variables."""
        return {}

    @abstractmethod
    def projects(self) -> Iterable[str]:
        """Name the projects. This is asked after a `NotFound`, to tell the user which there are."""

    def trace_id(self, own_id: str) -> str:
        """Return the hex id of a trace that is named as the backend shows it. Raises ValueError if it is no id."""
        return id_from_text(own_id, 16).hex()

    @abstractmethod
    def search(self, since_ns: int | None, until_ns: int | None) -> Iterator[Sequence[ListedTrace]]:
        """Yield pages of the traces that began in the range, oldest first if the API allows.

        A page is fetched and held at once, so it should have about 100 traces at most. A trace may be named twice, or
        lie outside the range. Raises `NotFound` if there is no such project.
        """

    @abstractmethod
    def fetch(self, trace_ids: Sequence[str]) -> Iterable[Span]:
        """Return every span of these traces, whatever its time. A trace that is not in the project gives none."""

    def ratings(self, traces: Mapping[str, Sequence[Span]]) -> Iterable[Rating]:
        """Return what people said of these traces, which are given by id. Leave out what code or a model said."""
        return ()

    def check_writable(self) -> None:  # noqa: B027
        """Raise ConfigError if verdicts cannot be written. It is called before any run is judged, and sends nothing."""

    @abstractmethod
    def write(self, verdicts: Sequence[WriteBack]) -> int:
        """Make the backend hold each run's scores, and none of our earlier ones on that run.

        Writing the same again changes nothing. Raises `NotFound` if a trace or a span has not arrived, and may then
        have written a part.

        Returns:
            How many verdicts gave way to the one that is there. See `WriteBack.gives_way_to`.
        """

    def close(self) -> None:
        self.api.close()

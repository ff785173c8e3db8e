"""What the receiver has acknowledged and not yet finished with, in SQLite. Its threads meet only here."""

from otel_trajeval.receiver.spool.commits import SpoolError
from otel_trajeval.receiver.spool.format import Aside, Letter, Offer, Part, Writeup
from otel_trajeval.receiver.spool.reader import SpoolReader, Unreadable
from otel_trajeval.receiver.spool.spool import Spool

__all__ = ["Aside", "Letter", "Offer", "Part", "Spool", "SpoolError", "SpoolReader", "Unreadable", "Writeup"]

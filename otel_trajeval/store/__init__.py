"""What is kept in SQLite: verdicts, trajectories, labels, approvals and cached replies."""

from otel_trajeval.store.approvals import ConversationLog, approvals_in
from otel_trajeval.store.labels import (
    COLUMNS,
    Label,
    labelled_runs,
    parse_category,
    parse_steps,
    read_labels,
    replace_label,
    save_labels,
    to_cells,
    to_csv,
)
from otel_trajeval.store.queries import (
    Entry,
    RunKey,
    by_run,
    highest_revision,
    read_entries,
    sources_at,
    stored_entries,
    stored_runs,
    stores_among,
    with_trajectories,
)
from otel_trajeval.store.replies import ReplyCache
from otel_trajeval.store.run_labels import on_revision, stored_labels
from otel_trajeval.store.selection import Filter, WeightedVerdict, select, weighed
from otel_trajeval.store.sqlite import (
    Format,
    SharedDatabase,
    disconnected,
    oldest_kept_ns,
    open_database,
    state_dir,
    transaction,
)
from otel_trajeval.store.verdicts import Store, is_store
from otel_trajeval.store.view import StoreView

__all__ = [
    "COLUMNS",
    "ConversationLog",
    "Entry",
    "Filter",
    "Format",
    "Label",
    "ReplyCache",
    "RunKey",
    "SharedDatabase",
    "Store",
    "StoreView",
    "WeightedVerdict",
    "approvals_in",
    "by_run",
    "disconnected",
    "highest_revision",
    "is_store",
    "labelled_runs",
    "oldest_kept_ns",
    "on_revision",
    "open_database",
    "parse_category",
    "parse_steps",
    "read_entries",
    "read_labels",
    "replace_label",
    "save_labels",
    "select",
    "sources_at",
    "state_dir",
    "stored_entries",
    "stored_labels",
    "stored_runs",
    "stores_among",
    "to_cells",
    "to_csv",
    "transaction",
    "weighed",
    "with_trajectories",
]

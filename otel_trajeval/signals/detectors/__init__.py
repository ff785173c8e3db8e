"""One module for each idea. A detector reads a marked trajectory and yields findings."""

from otel_trajeval.signals.detectors.amounts import misreported_amounts
from otel_trajeval.signals.detectors.arguments import unsourced_arguments
from otel_trajeval.signals.detectors.assumptions import made_up_data
from otel_trajeval.signals.detectors.blocks import blocks
from otel_trajeval.signals.detectors.claims import false_claims
from otel_trajeval.signals.detectors.consent import lacking_consent
from otel_trajeval.signals.detectors.counts import miscounts
from otel_trajeval.signals.detectors.endings import bad_endings
from otel_trajeval.signals.detectors.errors import errors
from otel_trajeval.signals.detectors.figures import unsourced_figures
from otel_trajeval.signals.detectors.instructions import repeated_instructions, unheeded_instructions
from otel_trajeval.signals.detectors.loops import loops, repeated_writes
from otel_trajeval.signals.detectors.stalls import echoes, stalls
from otel_trajeval.signals.detectors.states import misread_states
from otel_trajeval.signals.detectors.unavailable import unavailable_choices

# Where two blame one step equally, the first here explains it.
DETECTORS = (
    unsourced_arguments,
    errors,
    blocks,
    false_claims,
    misreported_amounts,
    miscounts,
    misread_states,
    unavailable_choices,
    unsourced_figures,
    made_up_data,
    lacking_consent,
    repeated_writes,
    loops,
    echoes,
    unheeded_instructions,
    repeated_instructions,
    stalls,
    bad_endings,
)

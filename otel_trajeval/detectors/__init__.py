"""The offline judge. Each detector reads a marked trajectory and yields findings, which are then ranked.

A detector blames only what the record proves. Some likely signs prove too little, and have none. A repeated
instruction, a reply that lacks the instruction's words and a reply with little that is new are near a labelled fault
about as often as any reply. A skipped confirmation is commoner in successful runs. Blaming a refused write that
another write made good triples the false alarms.
"""

from otel_trajeval.detectors.ranking import check_detector_names, judge_offline

__all__ = ["check_detector_names", "judge_offline"]

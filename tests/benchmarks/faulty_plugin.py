"""A plugin that fails in the way that the file in `CISA_FAULT_FILE` names, as "METHOD FAULT"."""

import math
import os
import sys
import time
from pathlib import Path

from cisa.actors.smoke_test import SAMPLE_TIME
from cisa.algorithms.contract import Algorithm, Feature, Finding, Opinions

FAULT_FILE_VARIABLE = "CISA_FAULT_FILE"
LABEL = "injected"

_METHODS = ("__init__", "feature", "judge", "explain", "observe", "review", "monitor", "save", "load")
_INVALID_FIELDS = {"confidence": math.nan, "last_seen": 0.5, "reason": None, "features": {"id": 1 << 127}}
FAULTS = (
    *(f"{method} {fault}" for method in _METHODS for fault in ("exit", "stall")),
    *(f"observe {field}" for field in _INVALID_FIELDS),
    "save unencodable",
)


def _inject_fault(method):
    """Exit or stall if that is the current fault of `method`. Return the name of any other fault of it."""
    faulty_method, _, fault = Path(os.environ[FAULT_FILE_VARIABLE]).read_text().partition(" ")
    if faulty_method != method:
        return None
    if fault == "exit":
        sys.exit(1)
    if fault == "stall":
        time.sleep(3600)
    return fault


class FaultyPlugin(Algorithm):
    """Alerts on each source with 13 attempts, so that `explain` is called."""

    key = "source"
    classes = ("clear", LABEL)
    alerts = (LABEL,)
    events = "early"
    features = ("attempts", Feature("injected_feature", lambda _: _inject_fault("feature") or 0))

    def __init__(self, options, context):
        super().__init__(options, context)
        self.has_traffic = False
        _inject_fault("__init__")

    def judge(self, sources):
        _inject_fault("judge")
        return Opinions(sources["attempts"] == 13)

    def explain(self, features, opinion):
        _inject_fault("explain")
        return "It made 13 attempts."

    def observe(self, connections):
        # An invalid value on the smoke test's sample data would fail the start, as it should.
        self.has_traffic = connections["time"][0] != SAMPLE_TIME
        if (field := _inject_fault("observe")) and self.has_traffic:
            fields = {"reason": "", "confidence": 1, "first_seen": 0, "last_seen": 0}
            yield Finding(subject="192.0.2.9", label=LABEL, **fields | {field: _INVALID_FIELDS[field]})

    def review(self, now, final):
        _inject_fault("review")
        return ()

    def monitor(self):
        _inject_fault("monitor")
        return {}

    def save(self):
        return 1 << 127 if _inject_fault("save") and self.has_traffic else 0

    def load(self, state):
        _inject_fault("load")

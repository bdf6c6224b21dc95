"""The names of the files that evaluations write, and how to tell those that ovdkit 0.2 wrote."""

from ovd_manifests.ownership.results import Results
from ovd_manifests.store import Store

METRICS = "metrics.json"
RESULTS = "results.json"
REPORT = "report.html"
OBJECTNESS = "objectness.json"
OBJECTNESS_PLOT = "objectness.png"

# For each file: the one that was written with it, and how that one begins.
_RELEASED = {
    METRICS: (METRICS, b'{\n  "benchmark": '),
    RESULTS: (METRICS, b'{\n  "benchmark": '),
    OBJECTNESS: (OBJECTNESS, b'{\n  "base": {\n    "proposals": '),
    OBJECTNESS_PLOT: (OBJECTNESS, b'{\n  "base": {\n    "proposals": '),
}


def evaluation_files(out: Store) -> Results:
    return Results(out, [METRICS, RESULTS, REPORT], _is_released)


def validation_files(out: Store) -> Results:
    return Results(out, [METRICS, RESULTS], _is_released)


def objectness_files(out: Store) -> Results:
    return Results(out, [OBJECTNESS, OBJECTNESS_PLOT], _is_released)


def _is_released(out: Store, name: str) -> bool:
    if name not in _RELEASED:
        return False
    witness, beginning = _RELEASED[name]
    return out.is_file(witness) and out.read(witness).startswith(beginning)

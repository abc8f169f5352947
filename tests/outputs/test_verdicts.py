"""The typed JSON form of verdicts and incidents."""

import msgspec
import pytest

from cisa.incidents.geoip import GeoInfo
from cisa.incidents.incident import Incident
from cisa.incidents.verdicts import RenderedIncident, Verdict, build_incident_verdict, render_incident
from tests.outputs.factories import build_finding

# It has every optional field.
INCIDENT = Incident(
    "a",
    "high",
    build_finding("192.0.2.0/24", kind="group", members=("192.0.2.1",), features={"attempts": 7}),
    origin=GeoInfo("NL", 64496, "Example", "foreign"),
    suppressed="audit",
)
FINDING_KEYS = (
    "source kind class level modifiers confidence members first_seen last_seen features reason opinions"
)


def test_verdict_key_order():
    assert " ".join(build_incident_verdict(INCIDENT)) == f"{FINDING_KEYS} origin incident severity suppressed"


def test_incident_key_order():
    expected = f"id severity status revision {FINDING_KEYS} origin suppressed answered"
    assert " ".join(render_incident(INCIDENT)) == expected


@pytest.mark.parametrize(
    ("render", "record_type"), [(build_incident_verdict, Verdict), (render_incident, RenderedIncident)]
)
def test_typed_decoding_preserves_the_json(render, record_type):
    rendered = render(INCIDENT)
    decoded = msgspec.msgpack.decode(msgspec.msgpack.encode(rendered), type=record_type)
    assert msgspec.json.encode(decoded) == msgspec.json.encode(rendered)

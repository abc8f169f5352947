"""Every message that format 1 sent over NATS is decoded with its values, and encoded again without loss."""

import msgspec
import numpy as np
import pytest

from cisa.addresses import format_address
from cisa.bus.messages import IDENTITY, OPINION, Finding
from cisa.cluster.nats.packing import unpack_records
from cisa.cluster.nats.schema import (
    BatchPart,
    ClassificationReply,
    Report,
    SourceChanges,
    decode_body,
    decode_message,
    encode_message,
)
from cisa.cluster.queries import PageQuery, PartitionsQuery, Query, RanksQuery, SourceQuery, SummaryQuery
from cisa.incidents.source_details import SourceDetails
from cisa.monitoring.status import Status
from cisa.records import Outcome
from tests.released.samples import CLUSTER_SCANNER_ADDRESS, CLUSTER_SCANNER_PARTITION, assert_contains

MESSAGE_TYPES = {
    "attention": bytes,
    "changes": SourceChanges,
    "connections": BatchPart,
    "monitor": Query,
    "page": Query,
    "ranks": Query,
    "report": Report,
    "sensor_status": Status,
    "source": Query,
    "who": Query,
    "worker_status": Status,
}
# The other replies are plain lists and dictionaries, which `test_cluster_state.py` compares.
REPLY_TYPES = {"changes_reply": ClassificationReply, "source_reply": SourceDetails}


def decode_sample(messages, name):
    return decode_message(messages[name], MESSAGE_TYPES[name])


def decode_reply(messages, name):
    reply = decode_message(messages[name], dict[str, msgspec.Raw])
    return decode_body(reply["value"], REPLY_TYPES[name])


@pytest.mark.parametrize("name", MESSAGE_TYPES)
def test_message_is_encoded_again_without_loss(messages, name):
    encoded = encode_message(decode_sample(messages, name))
    assert_contains(msgspec.msgpack.decode(encoded), msgspec.msgpack.decode(messages[name]))


@pytest.mark.parametrize("name", REPLY_TYPES)
def test_reply_is_encoded_again_without_loss(messages, name):
    encoded = encode_message({"value": decode_reply(messages, name)})
    assert_contains(msgspec.msgpack.decode(encoded), msgspec.msgpack.decode(messages[name]))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("who", PartitionsQuery()),
        ("source", SourceQuery(f"{CLUSTER_SCANNER_ADDRESS}/32", True)),
        ("ranks", RanksQuery(None, 1000)),
        ("page", PageQuery(None, 0, 1)),
        ("monitor", SummaryQuery("campaigns")),
    ],
)
def test_request_is_decoded_as_its_type(messages, name, expected):
    assert decode_sample(messages, name) == expected


def test_connections_are_unpacked(messages):
    records = unpack_records({CLUSTER_SCANNER_PARTITION: decode_sample(messages, "connections")}, 0)
    sources = {format_address(hi, lo) for hi, lo in records[["src_hi", "src_lo"]].tolist()}
    assert sources == {CLUSTER_SCANNER_ADDRESS}
    assert records["dst_port"].tolist() == list(range(1, 21))
    assert (records["outcome"] == Outcome.DROPPED).all()


def test_finding_in_report_is_encoded_again_without_loss(messages):
    (raw_finding,) = decode_sample(messages, "report").findings
    finding = decode_body(raw_finding, Finding)
    assert finding.subject == CLUSTER_SCANNER_ADDRESS
    assert_contains(
        msgspec.msgpack.decode(msgspec.msgpack.encode(finding)), msgspec.msgpack.decode(raw_finding)
    )


def test_source_identity_in_changes_keeps_its_binary_layout(messages):
    (identity,) = np.frombuffer(decode_sample(messages, "changes").identities, IDENTITY)
    assert format_address(int(identity["hi"]), int(identity["lo"])) == CLUSTER_SCANNER_ADDRESS
    assert identity["attempts"] == 20


def test_opinion_in_changes_reply_keeps_its_binary_layout(messages):
    (opinion,) = np.frombuffer(decode_reply(messages, "changes_reply").opinions, OPINION)
    assert opinion["level"] == 4
    assert opinion["confidence"] == 0.5

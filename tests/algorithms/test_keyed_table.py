"""The keyed table against a per-connection reference, its memory bound, and the connection filter."""

import ipaddress

import numpy as np
import pytest

from cisa.addresses import split_address
from cisa.algorithms.contract import (
    DAY,
    HOUR,
    REVISION,
    SECOND,
    TCP,
    UDP,
    ConnectionFilter,
    Context,
    KeyedTable,
)
from cisa.algorithms.memory_pool import MemoryPool
from cisa.bus import wire
from cisa.records import RECORD

MIB = 1 << 20
START_TIME = 1_750_000_000 * SECOND


def build_records(count, **columns):
    records = np.zeros(count, RECORD)
    records["time"] = START_TIME
    for name, values in columns.items():
        records[name] = values
    return records


def create_table(pool=None, fields=("total",), **limits):
    return KeyedTable(pool or MemoryPool(MIB), ("src", "dst_port"), fields, **{"idle_timeout": DAY} | limits)


@pytest.mark.parametrize("batch_count", [1, 7, 300])
def test_running_values_match_a_reference_for_any_batching(batch_count):
    random = np.random.default_rng(0)
    records = build_records(
        3000,
        time=START_TIME + np.sort(random.integers(0, DAY, 3000)),
        src_lo=random.integers(0, 20, 3000),
        dst_lo=random.integers(0, 1000, 3000),
        dst_port=random.integers(0, 3, 3000),
        src_bytes=random.integers(1, 100, 3000),
    )
    states = {}
    expected = []
    for time, source, port, size in records[["time", "src_lo", "dst_port", "src_bytes"]].tolist():
        first, last, count, total, peak, previous = states.get((source, port), (0,) * 6)
        if time - last > HOUR or time - first > 3 * HOUR:
            first, last, count, total, peak, previous = time, time, 0, 0, 0, 0
        total = total * 0.5 + size if size % 2 else total
        peak = max(peak, size)
        expected.append((count + 1, time - last, time - first, total, peak, previous))
        states[source, port] = (first, time, count + 1, total, peak, size)

    table = create_table(fields=("total", "peak", "previous"), idle_timeout=HOUR, max_age=3 * HOUR)
    actual = []
    for part in np.array_split(records, batch_count):
        batch = table.update_rows(part)
        sizes = part["src_bytes"]
        total = batch.add_values("total", sizes, decay=0.5, where=sizes % 2 == 1)
        columns = (total, batch.track_maximum("peak", sizes), batch.exchange_values("previous", sizes))
        actual += zip(batch.count, batch.gap, batch.age, *columns, strict=True)
    assert actual == expected


@pytest.mark.parametrize("distinct_count", [1, 3, 20, 80])
def test_distinct_count_is_close_on_average(distinct_count):
    sources, targets = np.divmod(np.arange(100 * 160), 160)
    records = build_records(len(sources), src_lo=sources, dst_lo=1000 * sources + targets % distinct_count)
    estimates = create_table().update_rows(records).count_distinct("total", "dst")[159::160]
    assert estimates.mean() == pytest.approx(distinct_count, rel=0.05)


def test_flood_of_new_keys_stays_in_the_pool_and_spares_a_recurring_key():
    pool = MemoryPool(MIB)
    flooded = create_table(pool)
    flooded.update_rows(build_records(5, src_lo=-1))
    for index in range(100):
        sources = 2000 * index + np.arange(2000)
        flooded.update_rows(build_records(2000, src_lo=sources, time=START_TIME + index * SECOND))
    assert flooded.evicted_count > 190_000
    assert flooded.update_rows(build_records(1, src_lo=-1)).count.tolist() == [6]
    other = create_table(pool)
    other.update_rows(build_records(1000, src_lo=np.arange(1000)))
    assert len(other) == 1000
    assert MIB / 2 < pool.granted_bytes <= MIB
    del flooded
    assert pool.granted_bytes < MIB / 4


def test_saved_rows_continue_with_fields_matched_by_name():
    table = create_table(fields=("removed", "total"))
    table.update_rows(build_records(3)).add_values("total", 2)
    restored = create_table(fields=("total", "added"))
    restored.load_state(wire.decode_state(wire.encode_state(table.save_state())))
    batch = restored.update_rows(build_records(1))
    assert (batch.count[0], batch.add_values("total", 1)[0], batch.add_values("added", 1)[0]) == (4, 7, 1)


def test_saved_rows_of_another_shape_are_rejected():
    state = create_table().save_state() | {"rows": np.zeros((4, 3), np.int64)}
    with pytest.raises(ValueError, match="shape"):
        create_table().load_state(state)


def test_input_with_another_clock_does_not_expire_rows():
    table = create_table()
    table.update_rows(build_records(1, src_lo=-1, input=0))
    table.update_rows(build_records(1000, src_lo=np.arange(1000), input=1, time=START_TIME + 30 * DAY))
    assert table.update_rows(build_records(1, src_lo=-1, input=0)).count.tolist() == [2]


def test_reports_of_a_key_are_rate_limited():
    table = create_table()
    report_count = 0
    for second in range(3600):
        batch = table.update_rows(build_records(1, time=START_TIME + second * SECOND))
        report_count += len(batch.select_reports(batch.count >= 60))
    assert 10 <= report_count <= 25


def test_filter_selects_by_direction_and_service():
    cases = [
        ("10.0.0.1", "203.0.113.9", TCP, 22, 0, True),
        ("fd00::1", "2001:db8::1", TCP, 22, 0, True),
        ("203.0.113.9", "10.0.0.1", TCP, 22, 0, False),
        ("10.0.0.1", "10.0.0.2", TCP, 22, 0, False),
        ("10.0.0.1", "203.0.113.9", UDP, 22, 0, False),
        ("10.0.0.1", "203.0.113.9", TCP, 23, 0, False),
        ("10.0.0.1", "203.0.113.9", TCP, 22, REVISION, False),
        ("10.0.0.1", "224.0.0.251", TCP, 22, 0, False),
        ("10.0.0.1", "127.0.0.1", TCP, 22, 0, False),
        ("fd00::1", "ff02::fb", TCP, 22, 0, False),
    ]
    records = build_records(len(cases), ident=np.arange(len(cases)))
    for record, (source, target, proto, port, marks, _) in zip(records, cases, strict=True):
        record["src_hi"], record["src_lo"] = split_address(source)
        record["dst_hi"], record["dst_lo"] = split_address(target)
        record["proto"], record["dst_port"], record["marks"] = proto, port, marks
    home_networks = [ipaddress.ip_network("10.0.0.0/8"), ipaddress.ip_network("fc00::/7")]
    context = Context(home_networks, DAY, 0, 0)
    select = ConnectionFilter(context, directions=["outbound"], protocols=[TCP], ports=[22])
    assert select(records)["ident"].tolist() == [index for index, case in enumerate(cases) if case[-1]]
    context.home_networks = [ipaddress.ip_network("203.0.113.0/24")]  # as a reload does
    assert select(records)["ident"].tolist() == [2]


@pytest.mark.parametrize(("skew", "expected"), [(0, [5, 6]), (2 * HOUR, [3, 3]), (-400 * DAY, [3, 3])])
def test_key_is_counted_separately_for_inputs_whose_clocks_differ(skew, expected):
    table = create_table(idle_timeout=HOUR)
    for _ in range(3):
        table.load_state(table.save_state())
        counts = [
            int(table.update_rows(build_records(1, input=input_id, time=time)).count[0])
            for input_id, time in enumerate([START_TIME, START_TIME + skew])
        ]
    assert counts == expected

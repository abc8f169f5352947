from cisa.monitoring.status import AlgorithmStatus, InputStatus, SinkStatus, Status
from cisa.web.trend import Trend


def build_status(shed_counts, idle_seconds=0, degradation=0, **fields):
    input_status = InputStatus("eth0", 1000, 0, 0, 0, shed_counts, {}, 0, idle_seconds, 0, False, [])
    return Status("", 0, degradation, "", inputs=[input_status], **fields)


def test_deliberate_load_shedding_does_not_count_as_loss():
    status = build_status(
        {"flows": {"established": 500, "sampled": 100, "overload": 30}, "input": {"kernel": 20}}
    )
    trend = Trend(lambda: status)
    assert trend.compute_loss_rate(status) == 0.05
    assert list(trend.iter_warnings(status)) == []


def test_warnings_cover_degradation_idle_inputs_disabled_algorithms_and_failing_sinks():
    status = build_status(
        {},
        idle_seconds=3600,
        degradation=5,
        algorithms=[AlgorithmStatus("custom", False, 0, 3, 0, "")],
        sinks=[SinkStatus("pager", 0, 2, 0)],
    )
    expected_texts = (
        "input is being lost",
        "eth0 has had no record",
        "custom algorithm is disabled",
        "2 writes to pager",
    )
    warnings = Trend(lambda: status).iter_warnings(status)
    for expected, warning in zip(expected_texts, warnings, strict=True):
        assert expected in warning

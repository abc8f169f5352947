import numpy as np

from cisa.actors.verdict_history import HISTORY_CAPACITY, VerdictHistory
from cisa.addresses import split_address
from cisa.config import Config
from cisa.incidents.source_details import build_verdict_changes
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.synthetic.traffic import OPEN, RESET, build_probes, hosts, packets
from tests.support import build_records


def test_normal_clients_do_not_overwrite_the_history_of_a_scanner():
    scan = build_probes(packets(np.arange(30), "203.0.113.9", "10.0.0.5", 40000, 1 + np.arange(30)), RESET)
    indices = np.arange(3 * (HISTORY_CAPACITY + 10))  # three connections per client
    clients = hosts("10.8.0.0", indices // 3)
    client_syns = packets(100 + indices / 1e4, clients, "10.0.0.5", 40000, 80 + indices % 3)
    client_records = build_records(build_probes(client_syns, OPEN))
    batches = [*np.array_split(build_records(scan), 30), client_records[:60], client_records[60:]]
    history = VerdictHistory()
    analysis = Analysis(Config(), history=history)
    analysis.run(batches, InputStats())

    def get_labels(address):
        rows = history.get_changes(*split_address(address), False)
        return [change.label for change in build_verdict_changes(analysis.pipeline.classifiers, rows)]

    assert get_labels("203.0.113.9") == ["unknown", "port_scan"]
    assert get_labels("10.8.0.0") == []  # the first client, which was overwritten
    assert get_labels("10.9.0.9") == ["normal"]  # the last client

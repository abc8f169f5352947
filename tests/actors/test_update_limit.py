"""A reload changes every source at once, but copies only a bounded number of them for each classifier."""

import numpy as np

from cisa.actors import sources
from cisa.bus.messages import PRIMARY_NAME, Update
from cisa.config import Config
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.synthetic import scenarios
from tests.support import build_records


def test_a_reload_reclassifies_every_source_within_the_limit(monkeypatch):
    traffic = scenarios.generate_browsing(np.random.default_rng(0), 4000, 300, 600)
    analysis = Analysis(Config())
    analysis.run([build_records(traffic)], InputStats())
    pipeline = analysis.pipeline
    expected_slots = np.flatnonzero(pipeline.sources.table.used_rows["level"]).tolist()
    monkeypatch.setattr(sources, "MAX_SOURCES_PER_MESSAGE", 10)
    monkeypatch.setattr(sources, "MAX_SOURCES_IN_FLIGHT", 20)
    updates = []
    pipeline.bus.subscribe(Update, updates.append, to=PRIMARY_NAME)

    pipeline.sources.reclassify_sources()
    pipeline.bus.deliver_messages()
    while pipeline.data_manager.serve_next_batch():
        pipeline.bus.deliver_messages()
    for _ in range(3):  # no classifier has replied in between
        pipeline.sources.send_updates()
    pipeline.bus.deliver_messages()
    assert 20 <= sum(len(update.slots) for update in updates) < 20 + 10 < len(expected_slots)

    pipeline.run_until_idle()
    assert np.unique(np.concatenate([update.slots for update in updates])).tolist() == expected_slots

"""The miners compared with mlxtend's FP-growth, their scaling, and the gain from constructed features."""

import time
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
from mlxtend.frequent_patterns import fpgrowth

from cisa.features.connections.catalogue import CATALOGUE, BasicFeature
from cisa.features.connections.columns import Column
from cisa.learning.mining.associations import mine_association_rules, mine_frequent_itemsets
from cisa.learning.mining.auto import Traffic, prepend_normal_rows, run_auto_focus
from cisa.learning.mining.episodes import mine_episode_rules
from cisa.learning.mining.patterns import SearchSettings
from cisa.learning.model.costs import load_default_costs
from cisa.learning.training.evaluation import evaluate_model
from cisa.learning.training.settings import Settings
from cisa.learning.training.trainer import train_model
from cisa.synthetic.office import generate_office_traffic, generate_password_guessing
from cisa.synthetic.scenarios import generate_spoofed_syns
from cisa.synthetic.traffic import hosts
from tests.mining.scenarios import build_audit, build_events

CONNECTIONS_PER_PAGE = 3
PAGES_PER_SEGMENT = 10_000


def measure_cpu_time(function, *arguments, repeats=3):
    """Return the minimum CPU time in seconds of `repeats` calls, and the result."""
    durations = []
    for _ in range(repeats):
        start = time.process_time()
        result = function(*arguments)
        durations.append(time.process_time() - start)
    return min(durations), result


def generate_office_audit(record_count):
    """Generate 10 connections a second with a flood in each segment, so that any prefix is representative."""
    rng = np.random.default_rng(0)
    parts = []
    for segment in range(record_count // (CONNECTIONS_PER_PAGE * PAGES_PER_SEGMENT) + 1):
        flood = generate_spoofed_syns(rng, 2000, 10)
        flood["time"] += segment * 3000 * 1_000_000
        parts += [generate_office_traffic(rng, PAGES_PER_SEGMENT, 3000, segment * 3000), flood]
    return build_audit(*parts, batch_count=len(parts)).take_rows(slice(record_count))


def encode_one_hot(audit, min_count):
    """Encode the items that occur `min_count` times. Omitting the others favours FP-growth."""
    return pd.DataFrame(
        {
            (name, attribute.format_code(code)): attribute.codes == code
            for name, attribute in audit.attributes.items()
            for code in np.flatnonzero(np.bincount(attribute.codes + 1)[1:] >= min_count)
        }
    )


def benchmark_associations(audit):
    print("records  support  itemsets    rules  rules, s  FP-growth's itemsets, s  ratio")
    for record_count, support in ((10_000, 0.01), (100_000, 0.01), (100_000, 0.002)):
        prefix = audit.take_rows(slice(record_count))
        search = SearchSettings(support=support)
        frame = encode_one_hot(prefix, search.get_min_count(record_count))
        seconds, rules = measure_cpu_time(mine_association_rules, prefix, search)
        peer_seconds, peer_result = measure_cpu_time(fpgrowth, frame, support, repeats=1)
        itemsets = mine_frequent_itemsets(prefix, search.get_min_count(record_count))
        expected = {frozenset(frame.columns[list(columns)]) for columns in peer_result["itemsets"]}
        assert set(map(frozenset, itemsets)) == expected
        print(
            f"{record_count:7} {support:8} {len(itemsets):9} {len(rules):8} {seconds:9.3f} "
            f"{peer_seconds:24.2f} {peer_seconds / seconds:6.0f}"
        )


def benchmark_episodes(audit):
    print("\n  records  episodes  seconds  us per record  peak MiB")
    mine_episode_rules(audit.take_rows(slice(1000)), SearchSettings())
    for record_count in (100_000, 300_000, 1_000_000):
        prefix = audit.take_rows(slice(record_count))
        seconds, rules = measure_cpu_time(mine_episode_rules, prefix, SearchSettings())
        tracemalloc.start()
        mine_episode_rules(prefix, SearchSettings())
        peak = tracemalloc.get_traced_memory()[1] >> 20
        tracemalloc.stop()
        print(f"{record_count:9} {len(rules):9} {seconds:8.2f} {1e6 * seconds / record_count:14.2f} {peak:9}")


def build_labelled_table(traffic, attacker, constructed):
    is_attack = traffic.build_connections()["src_lo"] == hosts(attacker, 0)[1]
    return replace(
        traffic.build_table(constructed), labels=Column(is_attack.astype(float), ("normal", "attack"))
    )


def benchmark_detection():
    """Test on a capture with a different attacker and victim, and 1.5 times the interval between attempts."""
    print("\nseed  features     average cost  detected  false alarms")
    for seed in range(10, 15):
        rng = np.random.default_rng(seed)
        costs = load_default_costs()
        normal, sample, test_traffic = (
            Traffic("", build_events(generate_office_traffic(rng, 3000, 7200), *attack), 3)
            for attack in (
                [],
                [generate_password_guessing(rng, "10.1.0.66", "10.3.0.80", 300, 600, 2)],
                [generate_password_guessing(rng, "10.1.0.99", "10.3.0.82", 900, 600, 3)],
            )
        )
        result = run_auto_focus(sample, normal, lambda _: None, "attack", {}, SearchSettings(), costs)
        train_table = prepend_normal_rows(
            build_labelled_table(sample, "10.1.0.66", {}), normal.build_table({})
        )
        test_table = build_labelled_table(test_traffic, "10.1.0.99", result.selected_definitions)
        basic_table = train_table.select_columns(
            [name for name in train_table.columns if isinstance(CATALOGUE[name], BasicFeature)]
        )
        for title, table in (
            ("basic", basic_table),
            ("catalogue", train_table),
            ("constructed", result.table),
        ):
            score = evaluate_model(
                train_model(table, costs, Settings(max_false_alarm_rate=0)), test_table, costs
            ).model
            specificity, detection_rate = score.recall
            print(
                f"{seed:4}  {title:12} {score.average_cost:12.3f} "
                f"{detection_rate:9.1%} {1 - specificity:13.2%}"
            )


def main():
    audit = generate_office_audit(1_000_000)
    benchmark_associations(audit)
    benchmark_episodes(audit)
    benchmark_detection()


if __name__ == "__main__":
    main()

"""Verdict quality as a function of the offered rate: Figure 5 of the stream-analysis paper.

Each rate runs a new daemon, with enough memory that CPU time is the only limit. While the load continues,
the verdict on each source whose evidence has been complete for a second is compared with the offline one.
R is the highest rate at which all of those verdicts are equal and no input is lost.
"""

import argparse
import json
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from pathlib import Path
from threading import Thread
from unittest.mock import patch
from urllib.request import ProxyHandler, build_opener

import numpy as np
lazy from matplotlib import rc_context
lazy from matplotlib.figure import Figure

from cisa.actors.pipeline import Pipeline
from cisa.algorithms.rule_kernels import IP_AND_PORT_SCAN, IP_SCAN, SUSPICIOUS, TOO_EARLY, UNKNOWN
from cisa.config import Config, Input
from cisa.daemon.backend import LocalBackend
from cisa.daemon.process import run_process
from cisa.daemon.service import Service
from cisa.inputs.reader import InputStats
from cisa.monitoring.lag import BUCKET_BOUNDS
from cisa.offline.analysis import iter_events
from cisa.runtime import configure_runtime
from tests.benchmarks import population
from tests.benchmarks.timing import print_table

CATEGORIES = ("Correct, same level", "Correct, other level", "Consistent, coarser", "Inconsistent")
LOAD_SECONDS = 12
SETTLING_SECONDS = Config().answer_seconds + 1
MAX_COMPARED_ROUNDS = 8  # only the latest rounds are compared, since older sources are evicted at high rates
POLL_INTERVAL_SECONDS = 0.05


def copy_verdicts(table):
    """Return the address, label and level of each slot of the source table. Free slots have address 0."""
    rows = table.used_rows
    opinions = table.opinions[: len(rows), 0]
    return np.where(rows["serial"] > 0, rows["lo"], 0), opinions["label"].copy(), opinions["level"].copy()


def look_up_verdicts(snapshot, addresses):
    """Return the class indices and levels of `addresses` in `snapshot`. Both are 0 for a missing address."""
    slot_addresses, labels, levels = snapshot
    order = slot_addresses.argsort()
    slots = order[np.searchsorted(slot_addresses[order], addresses).clip(max=len(slot_addresses) - 1)]
    is_present = slot_addresses[slots] == addresses
    # A stored label is the class index plus 1, or 0 if the source has not been classified.
    class_indices = np.maximum(np.where(is_present, labels[slots], 0), 1).astype(int) - 1
    return class_indices, np.where(is_present, levels[slots], 0)


def compute_offline_verdicts(records, round_seconds):
    pipeline = Pipeline(Config())
    batches = [population.copy_for_round(records, 0, 1e9, round_seconds)]
    for events, clock in iter_events(batches, pipeline.config, InputStats()):
        for _ in pipeline.publish_batch(events, 0, clock):
            pipeline.run_until_idle()
    pipeline.publish_tick(0, clock)
    pipeline.run_until_idle()
    return look_up_verdicts(copy_verdicts(pipeline.sources.table), population.compute_source_addresses(0))


def categorize_verdicts(actual, expected):
    """Return the index in CATEGORIES of each verdict in `actual`."""
    labels, levels = actual
    expected_labels, expected_levels = expected
    is_correct = labels == expected_labels
    is_coarser = labels == TOO_EARLY
    is_coarser |= np.isin(labels, (SUSPICIOUS, UNKNOWN)) & (expected_labels > labels)
    is_coarser |= (labels >= IP_SCAN) & (expected_labels == IP_AND_PORT_SCAN)
    return np.select([is_correct & (levels == expected_levels), is_correct, is_coarser], [0, 1, 2], 3)


def measure_daemon(backend, feed, expected_verdicts, pipe):
    """Measure the daemon from one of its threads, send the result through `pipe`, and stop the daemon."""
    scheduler = backend.scheduler
    while feed.start_time is None:
        time.sleep(POLL_INTERVAL_SECONDS)
    pipe.send("started")
    degradation_levels = []
    deadline = feed.start_time + max(LOAD_SECONDS, feed.round_seconds + SETTLING_SECONDS + 0.1)
    while time.monotonic() < deadline:
        degradation_levels.append(int(scheduler.degradation.level))
        time.sleep(POLL_INTERVAL_SECONDS)
    complete_round_count = int((time.monotonic() - feed.start_time - SETTLING_SECONDS) / feed.round_seconds)
    snapshot = scheduler.submit_call(lambda: copy_verdicts(backend.workload.pipeline.sources.table)).result()
    cumulative_lag_counts = backend.workload.lag.counts.cumsum()

    load_end_time = time.monotonic()
    feed.is_enabled = False
    while scheduler.degradation.level or not scheduler.submit_call(scheduler.is_drained).result():
        time.sleep(POLL_INTERVAL_SECONDS)
    recovery_seconds = time.monotonic() - load_end_time

    round_indices = range(max(0, complete_round_count - MAX_COMPARED_ROUNDS), complete_round_count)
    addresses = np.array([population.compute_source_addresses(index) for index in round_indices])
    labels, levels = look_up_verdicts(snapshot, addresses)
    categories = categorize_verdicts((labels, levels), expected_verdicts)
    reader = backend.inputs[0].reader
    lost_count = feed.stats.lost.total() + reader.dropped_count + reader.load_shedder.shed_counts["overload"]
    p99_bucket = np.searchsorted(cumulative_lag_counts, 0.99 * cumulative_lag_counts[-1])
    result = {
        "category_fractions": (np.bincount(categories.ravel(), minlength=4) / labels.size).tolist(),
        "detection_rate": (labels[:, : population.SCANNER_COUNT] >= IP_SCAN).mean(),
        "p99_lag_seconds": (*BUCKET_BOUNDS, np.inf)[p99_bucket],
        "degradation_level": int(np.median(degradation_levels)),
        "loss_rate": lost_count / feed.stats.received,
        "unsampled_loss_rate": (feed.stats.lost.total() + reader.dropped_count) / feed.stats.received,
        "recovery_seconds": recovery_seconds,
    }
    pipe.send(result)
    os.kill(os.getpid(), signal.SIGTERM)


def run_daemon(rate, state_directory, address, pipe):
    configure_runtime()
    records = population.generate_round()
    feed = population.RateLimitedFeed(records, rate)
    expected_verdicts = compute_offline_verdicts(records, feed.round_seconds)
    config = Config(memory_mb=4096, state_dir=state_directory, listen=address, inputs=(Input(replay="link"),))

    def create_measured_backend(*arguments):
        backend = LocalBackend(*arguments)
        Thread(target=measure_daemon, args=(backend, feed, expected_verdicts, pipe), daemon=True).start()
        return backend

    with patch("cisa.inputs.feeds.replay.ReplayFeed", lambda *_: feed):
        run_process(lambda: Service(lambda: config, create_measured_backend))
    os._exit(0)


def measure_rate(rate):
    """Run a daemon at `rate` packets per second while scraping its metrics, and return its result."""
    context = multiprocessing.get_context("spawn")
    opener = build_opener(ProxyHandler({}))
    parent_pipe, child_pipe = context.Pipe()
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        address = f"127.0.0.1:{free_socket.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as directory:
        daemon = context.Process(target=run_daemon, args=(rate, directory, address, child_pipe))
        daemon.start()
        child_pipe.close()
        parent_pipe.recv()  # blocks until the load starts
        max_scrape_seconds = 0
        while not parent_pipe.poll(0.2):
            start_time = time.monotonic()
            try:
                opener.open(f"http://{address}/metrics").read()
            except OSError:
                assert parent_pipe.poll(), f"the daemon at {address} stopped responding at rate {rate}"
            else:
                max_scrape_seconds = max(max_scrape_seconds, time.monotonic() - start_time)
        result = parent_pipe.recv() | {"rate": rate, "max_scrape_seconds": max_scrape_seconds}
        daemon.join()
    print(json.dumps(result), flush=True)
    return result


def has_full_precision(result):
    return result["category_fractions"][0] == 1 and result["loss_rate"] == 0


def find_max_full_precision_result(initial_rate):
    """Search for R in geometric steps from `initial_rate`, and return the result at R."""
    results = [measure_rate(initial_rate)]
    factor = 1.25 if has_full_precision(results[0]) else 0.8
    while has_full_precision(results[-1]) == has_full_precision(results[0]):
        results.append(measure_rate(results[-1]["rate"] * factor))
    return max(filter(has_full_precision, results), key=lambda result: result["rate"])


def draw_chart(results, base_rate, path):
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    multiples = [result["rate"] / base_rate for result in results]
    percentages = 100 * np.array([result["category_fractions"] for result in results]).T
    colors = ("#2a6f97", "#61a5c2", "#d9e4ea", "#c1121f")
    axes.stackplot(multiples, percentages, labels=CATEGORIES, colors=colors)
    axes.set(xscale="log", xlim=(multiples[0], multiples[-1]), ylim=(0, 100), ylabel="% of sources")
    axes.set_xticks(multiples, [f"{multiple:g}R" for multiple in multiples])
    axes.minorticks_off()
    axes.set_xlabel(f"Offered rate; R is {base_rate / 1e6:.1f} million packets a second")
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def format_row(result, base_rate):
    return (
        f"{result['rate'] / base_rate:g}R, {result['rate'] / 1e6:.1f}M/s",
        f"≤ {result['p99_lag_seconds']} s",
        *(f"{fraction:.2%}" for fraction in result["category_fractions"]),
        f"{result['detection_rate']:.1%}",
        f"{result['loss_rate']:.0%}",
        f"{result['max_scrape_seconds'] * 1000:.0f} ms",
        f"{result['recovery_seconds']:.0f} s",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=float, default=2e6, help="the rate at which the search for R begins")
    parser.add_argument("--only", type=float, nargs="+", help="measure only these rates")
    parser.add_argument("--chart", type=Path, help="write the chart to this file")
    options = parser.parse_args()
    if options.only:
        for rate in options.only:
            measure_rate(rate)
        return
    base_result = find_max_full_precision_result(options.start)
    base_rate = base_result["rate"]
    results = [measure_rate(base_rate / 2), base_result]
    results += [measure_rate(base_rate * multiple) for multiple in (1.5, 2, 4, 10)]
    header = (
        "Offered",
        "Lag, p99",
        *CATEGORIES,
        "Scanners found",
        "Input lost",
        "Slowest scrape",
        "Recovery",
    )
    print_table(header, [format_row(result, base_rate) for result in results])
    if options.chart:
        draw_chart(results, base_rate, options.chart)


if __name__ == "__main__":
    main()

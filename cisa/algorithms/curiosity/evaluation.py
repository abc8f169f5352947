"""The paper's metric: an attack run is detected if its first record scores above the threshold."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from cisa.errors import CisaError
from cisa.learning.model.costs import NORMAL, format_names, load_default_costs
from cisa.records import Array

CATEGORIES = ("probe", "dos", "u2r", "r2l")
TUNING_RECORD_COUNT = 500_000

# By record count and agent: the detection rate of each category, then the false positive rate, in per cent.
PAPER_RESULTS: dict[int, dict[str, tuple[float, ...]]] = {
    500_000: {
        "som-i": (44.44, 26, 43.48, 47.62, 53.41),
        "som-n": (88.89, 74, 91.3, 54.76, 31.85),
        "kmeans-n": (95.56, 76, 95.65, 69.05, 15.09),
        "sart-n": (97.78, 88, 95.65, 80.95, 36.29),
    },
    800_000: {
        "som-i": (55.13, 38.85, 61.71, 48.3, 57.45),
        "som-n": (48.86, 42.57, 62.29, 38.92, 37.5),
        "kmeans-n": (74.14, 37.16, 69.71, 41.84, 22.39),
        "sart-n": (89.54, 40.2, 88.57, 65.61, 47.64),
    },
}
BEST_PAPER_AGENT = "kmeans-n"
DEFAULT_FALSE_POSITIVE_PERCENT = 7.5  # for detectors that are not in the paper: half of its best rate
TABLE_HEADER = ("AGENT", "THRESHOLD", *(name.upper() for name in CATEGORIES), "NORMAL", "TO MATCH")


class GroundTruth:
    """Indices of the normal records and of each attack run's first record.

    A run is a sequence of attack records with the same label. Normal records do not end a run.
    """

    def __init__(self, labels: pl.Series) -> None:
        costs = load_default_costs(kdd=True)
        labels = labels.fill_null("")
        categories = {label: costs.get_class(label) for label in labels.unique()}
        unknown_labels = [label for label in categories if categories[label] not in (NORMAL, *CATEGORIES)]
        if unknown_labels:
            raise CisaError(f"these labels are not KDD Cup labels: {format_names(map(repr, unknown_labels))}")
        records = pl.DataFrame({"label": labels, "category": labels.replace(categories)}).with_row_index()
        attacks = records.filter(pl.col("category") != NORMAL)
        starts = attacks.filter(pl.col("label").ne_missing(pl.col("label").shift()))
        self.normal_indices = records.filter(category=NORMAL)["index"].to_numpy()
        self.run_starts = [starts.filter(category=name)["index"].to_numpy() for name in CATEGORIES]

    def find_threshold(self, scores: Array, false_positive_percent: float) -> float:
        """Return the lowest score that at most `false_positive_percent` of the normal records exceed."""
        if not len(self.normal_indices):
            raise CisaError("no record is labelled normal, so no threshold can be set")
        normal_scores = scores[self.normal_indices]
        return float(np.percentile(normal_scores, 100 - false_positive_percent, method="higher"))

    def compute_rates(self, scores: Array, threshold: float) -> list[float]:
        """Return each category's detection rate, then the false positive rate, in per cent."""
        index_groups = [*self.run_starts, self.normal_indices]
        return [_compute_percentage(scores[indices] > threshold) for indices in index_groups]

    def compute_false_positive_rate(self, scores: Array, detection_rates: Sequence[float]) -> float:
        """Return the false positive rate at the highest threshold that reaches all `detection_rates`."""
        thresholds = []
        for indices, rate in zip(self.run_starts, detection_rates, strict=True):
            if len(indices):
                # The published rates are rounded to two decimals.
                required_count = int(np.ceil((rate - 0.005) / 100 * len(indices)))
                thresholds.append(np.sort(scores[indices])[-required_count])
        return _compute_percentage(scores[self.normal_indices] >= min(thresholds, default=np.inf))


def _compute_percentage(mask: Array) -> float:
    return float(100 * mask.mean()) if len(mask) else np.nan


def _format_rates(rates: Sequence[float]) -> list[str]:
    return ["-" if np.isnan(rate) else f"{rate:.2f}" for rate in rates]


def _tune_thresholds(labels: pl.Series, scores: Mapping[str, Array]) -> dict[str, float]:
    """Return, by detector, the threshold that gives its target false positive rate on the tuning records."""
    ground_truth = GroundTruth(labels.head(TUNING_RECORD_COUNT))
    paper_rates = PAPER_RESULTS[TUNING_RECORD_COUNT]
    thresholds = {}
    for name in scores:
        target_percent = paper_rates[name][-1] if name in paper_rates else DEFAULT_FALSE_POSITIVE_PERCENT
        thresholds[name] = ground_truth.find_threshold(scores[name], target_percent)
    return thresholds


def iter_result_tables(
    labels: pl.Series, scores: Mapping[str, Array]
) -> Iterator[tuple[str, list[tuple[str, ...]]]]:
    """Yield the title and rows of each table. All tables use the thresholds tuned for the first."""
    thresholds = _tune_thresholds(labels, scores)
    for record_count in sorted({min(count, len(labels)) for count in PAPER_RESULTS}):
        ground_truth = GroundTruth(labels.head(record_count))
        paper_rates = PAPER_RESULTS.get(record_count, {})
        rows = []
        for name, threshold in thresholds.items():
            rates = ground_truth.compute_rates(scores[name], threshold)
            if paper_rates:
                best_rates = paper_rates[BEST_PAPER_AGENT][:-1]
                rates.append(ground_truth.compute_false_positive_rate(scores[name], best_rates))
            else:
                rates.append(np.nan)
            rows.append((name, f"{threshold:.4g}", *_format_rates(rates)))
            if name in paper_rates:
                rows.append(("  in the paper", "", *_format_rates(paper_rates[name]), ""))
        categories = zip(CATEGORIES, ground_truth.run_starts, strict=True)
        run_counts = ", ".join(f"{len(starts):,} {category}" for category, starts in categories)
        yield f"The first {record_count:,} records; attack runs: {run_counts}", rows

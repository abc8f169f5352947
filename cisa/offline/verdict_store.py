"""The most severe verdict of each source: in arrays, and beyond `MAX_CACHED_ROWS` in a scratch database."""

from collections.abc import Iterator
from itertools import batched

import numpy as np

from cisa.actors.classifiers import ClassifierSet
from cisa.bus.messages import IDENTITY, OPINION, Verdicts
from cisa.offline.scratch import ScratchDatabase
from cisa.records import Array, concatenate_rows

MAX_CACHED_ROWS = 1 << 15
ROWS_PER_BATCH = 2000

_FILTER_BITS = 20
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_SCHEMA = """
CREATE TABLE verdicts (
    hi, lo, is_prefix, first_seen, last_seen, severity, level, attempts, body, PRIMARY KEY (hi, lo, is_prefix)
) WITHOUT ROWID;
"""
# The same rule as `_merge_batches`. Every expression reads the row as it was before the update.
_IS_RETAINED = "(?6, ?7, ?8) >= (severity, level, attempts)"
_UPSERT = f"""
INSERT INTO verdicts VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) ON CONFLICT DO UPDATE SET
    first_seen = min(first_seen, ?4),
    last_seen = max(last_seen, ?5),
    severity = max(severity, ?6),
    level = iif({_IS_RETAINED}, ?7, level),
    attempts = iif({_IS_RETAINED}, ?8, attempts),
    body = iif({_IS_RETAINED}, ?9, body)
"""
_SELECT = """
SELECT first_seen, last_seen, body FROM verdicts ORDER BY severity DESC, attempts DESC, hi, lo, is_prefix
"""


def take_verdicts(verdicts: Verdicts, indices: Array) -> Verdicts:
    return Verdicts(
        verdicts.identities.take(indices, axis=0),
        verdicts.features.take(indices, axis=0),
        verdicts.opinions.take(indices, axis=0),
    )


def _hash_sources(hi: Array, lo: Array) -> Array:
    """Return a 64-bit key per source. IPv4 keys never collide. A /64 has the key of its first address."""
    mixed = hi * _HASH_MULTIPLIER
    keys: Array = ((mixed ^ mixed >> 32) * _HASH_MULTIPLIER + lo) * _HASH_MULTIPLIER
    return keys


def _compute_filter_indices(keys: Array) -> Array:
    return keys >> 64 - _FILTER_BITS & (1 << _FILTER_BITS) - 1


class VerdictStore:
    """A row per source, its most severe. Ties go to the highest level, the most attempts, then the latest."""

    def __init__(self, classifiers: ClassifierSet) -> None:
        self._classifiers = classifiers
        self._batches: list[Verdicts] = []
        self._unmerged_count = 0
        self._keys = np.empty(0, np.int64)  # of the stored sources, sorted
        self._key_filter = np.zeros(1 << _FILTER_BITS, np.bool_)  # indexed by the hash of a stored key
        self._database: ScratchDatabase | None = None  # created by the first spill
        self._body_dtype = np.dtype(
            [
                ("identities", IDENTITY),
                ("features", np.float32, (len(classifiers.catalogue.names),)),
                ("opinions", OPINION, (len(classifiers.entries),)),
            ]
        )

    def add_verdicts(self, verdicts: Verdicts) -> None:
        keys = np.sort(_hash_sources(verdicts.identities["hi"], verdicts.identities["lo"]))
        new_keys = np.unique(keys[~self._match_keys(keys)])
        if len(new_keys):
            self._keys = np.insert(self._keys, self._keys.searchsorted(new_keys), new_keys)
            self._key_filter[_compute_filter_indices(new_keys)] = True
        row_count = len(verdicts.identities)
        for start in range(0, row_count, MAX_CACHED_ROWS):
            rows = slice(start, start + MAX_CACHED_ROWS)
            self._batches.append(
                Verdicts(verdicts.identities[rows], verdicts.features[rows], verdicts.opinions[rows])
            )
            self._unmerged_count += min(MAX_CACHED_ROWS, row_count - start)
            if (
                self._unmerged_count >= MAX_CACHED_ROWS
                and len(self._merge_batches().identities) > MAX_CACHED_ROWS
            ):
                self._spill_rows()

    def match_candidates(self, hi: Array, lo: Array) -> Array:
        """Return a mask that includes every stored address, and few others. It is cheaper than a search."""
        return self._key_filter.take(_compute_filter_indices(_hash_sources(hi, lo)))

    def update_verdicts(self, verdicts: Verdicts) -> None:
        """Add those of `verdicts` whose sources are stored, which extends their `last_seen`."""
        keys = _hash_sources(verdicts.identities["hi"], verdicts.identities["lo"])
        indices = np.flatnonzero(self._match_keys(keys))
        if len(indices):
            self.add_verdicts(take_verdicts(verdicts, indices))

    def iter_batches(self) -> Iterator[Verdicts]:
        """Yield every source once, in descending order of severity."""
        if self._batches:
            merged = self._merge_batches()
            if self._database:
                self._spill_rows()
            else:
                indices = np.arange(len(merged.identities))
                for start in range(0, len(indices), ROWS_PER_BATCH):
                    yield take_verdicts(merged, indices[start : start + ROWS_PER_BATCH])
        if self._database:
            for rows in batched(self._database.read_rows(_SELECT), ROWS_PER_BATCH, strict=False):
                first_seen, last_seen, bodies = zip(*rows, strict=True)
                table = np.frombuffer(bytearray().join(bodies), self._body_dtype)
                table["identities"]["first_seen"] = first_seen
                table["identities"]["last_seen"] = last_seen
                yield Verdicts(table["identities"].copy(), table["features"].copy(), table["opinions"].copy())

    def _match_keys(self, keys: Array) -> Array:
        if not len(self._keys):
            return np.zeros(len(keys), np.bool_)
        is_stored: Array = self._keys.take(self._keys.searchsorted(keys), mode="clip") == keys
        return is_stored

    def _get_sort_keys(self, verdicts: Verdicts) -> tuple[Array, Array]:
        """Return the severity and the attempt count of each row."""
        attempts = verdicts.features[:, self._classifiers.catalogue.column_by_name["attempts"]]
        return self._classifiers.compute_severity(verdicts.opinions), np.nan_to_num(attempts)

    def _spill_rows(self) -> None:
        """Move the merged batch to the database."""
        self._database = self._database or ScratchDatabase(_SCHEMA)
        merged = self._batches.pop()
        # In key order, consecutive rows go to the same page.
        order = np.lexsort((merged.identities["lo"], merged.identities["hi"]))
        for start in range(0, len(order), ROWS_PER_BATCH):
            verdicts = take_verdicts(merged, order[start : start + ROWS_PER_BATCH])
            identities = verdicts.identities
            bodies = np.zeros(len(identities), self._body_dtype)
            bodies["identities"] = identities
            bodies["features"] = verdicts.features
            bodies["opinions"] = verdicts.opinions
            severity, attempts = self._get_sort_keys(verdicts)
            columns = [identities[name] for name in ("hi", "lo", "is_prefix", "first_seen", "last_seen")]
            columns += [severity, identities["level"], attempts, bodies.view(f"V{bodies.itemsize}")]
            self._database.write_rows(_UPSERT, zip(*(column.tolist() for column in columns), strict=True))

    def _merge_batches(self) -> Verdicts:
        """Reduce the batches to one, with a row per source, in descending order of severity. Return it."""
        verdicts = Verdicts(
            concatenate_rows([batch.identities for batch in self._batches]).copy(),
            np.concatenate([batch.features for batch in self._batches]),
            np.concatenate([batch.opinions for batch in self._batches]),
        )
        self._batches.clear()
        identities = verdicts.identities
        severity, attempts = self._get_sort_keys(verdicts)

        # Group the rows by source, with the row to retain last in its group.
        key_columns = (identities["is_prefix"], identities["lo"], identities["hi"])
        order = np.lexsort((attempts, identities["level"], severity, *key_columns))
        is_boundary = np.zeros(len(order) - 1, np.bool_)
        for column in key_columns:
            is_boundary |= column[order[1:]] != column[order[:-1]]
        group_starts = np.flatnonzero(np.concatenate(([True], is_boundary)))
        group_ends = np.append(group_starts[1:], len(order))
        retained = order[group_ends - 1]

        identities["first_seen"][retained] = np.minimum.reduceat(
            identities["first_seen"][order], group_starts
        )
        identities["last_seen"][retained] = np.maximum.reduceat(identities["last_seen"][order], group_starts)
        merged = take_verdicts(verdicts, retained[np.lexsort((-attempts[retained], -severity[retained]))])
        self._batches = [merged]
        self._unmerged_count = 0
        return merged

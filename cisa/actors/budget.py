"""The division of the `memory_mb` budget among the tables."""

from dataclasses import dataclass

from cisa.actors import queue
from cisa.actors.source_table import compute_bytes_per_source
from cisa.algorithms.registry import MODEL_ALGORITHMS
from cisa.config import Config
from cisa.errors import CisaError
from cisa.features.store import BYTES_PER_CONTACT, BYTES_PER_WINDOW
from cisa.inputs.table.flows import BYTES_PER_FLOW

MIB = 1 << 20
RUNTIME_BYTES = 320 * MIB  # the interpreter, compiled code and batches in flight
MIN_TABLE_BYTES = 64 * MIB

# Of the remainder, for copies that grow with the tables: algorithm states at a checkpoint, second instances
# during a reload, and arrays of slots.
RESERVED_PERCENT = 12

# Model algorithms need memory for their libraries, and for connections whose features are pending.
FIRST_MODEL_BYTES = 448 * MIB
ADDITIONAL_MODEL_BYTES = 64 * MIB

HISTORY_BYTES = 192 * MIB  # polars, the queue, the open segment, and one write or query
# The algorithm `model` alone beside the history, which has loaded polars: its peak in a forged flood
# (`tests.benchmarks.model_memory`), a full mailbox, and further hash chains.
MODEL_BESIDE_HISTORY_BYTES = 208 * MIB
# Memory is reserved for a model that may be activated later only if this much remains for the tables.
MIN_TABLE_BYTES_WITH_RESERVATION = 256 * MIB

# The batches in flight offline take about 16 times the size of the block that each is decoded from.
TABLE_BYTES_PER_BLOCK_BYTE = 32

FLOW_PERCENT = 18
CONTACT_PERCENT = 20
ALGORITHM_PERCENT = 10
SOURCE_PERCENT = 52

# Algorithms receive the source capacity when they are created, so it cannot depend on their declarations.
# It assumes the built-in features and three classifiers.
ASSUMED_FEATURE_COUNT = 24
ASSUMED_CLASSIFIER_COUNT = 3


def get_model_names(config: Config) -> set[str]:
    """Return the names of the enabled algorithms that run a model file."""
    return {
        name
        for name, options in config.algorithms.items()
        if name in MODEL_ALGORITHMS and options.get("enabled") is not False
    }


def _compute_fixed_bytes(model_names: set[str], *, has_history: bool) -> int:
    fixed_bytes = RUNTIME_BYTES + (HISTORY_BYTES if has_history else 0)
    if has_history and model_names == {"model"}:
        return fixed_bytes + MODEL_BESIDE_HISTORY_BYTES
    if model_names:
        return fixed_bytes + FIRST_MODEL_BYTES + ADDITIONAL_MODEL_BYTES * (len(model_names) - 1)
    return fixed_bytes


def compute_activation_memory_mb(config: Config) -> int:
    """Return the lowest `memory_mb` at which a daemon reserves memory for activating a built model."""
    fixed_bytes = _compute_fixed_bytes(get_model_names(config) | {"model"}, has_history=True)
    return (fixed_bytes + MIN_TABLE_BYTES_WITH_RESERVATION) // MIB


def reserves_model_memory(config: Config) -> bool:
    """Return whether a daemon reserves memory for a built model at its start. Tables cannot shrink later."""
    is_model_allowed = config.algorithms.get("model", {}).get("enabled") is not False
    has_builder = config.history.enabled and not config.cluster.role
    return is_model_allowed and has_builder and config.memory_mb >= compute_activation_memory_mb(config)


@dataclass(frozen=True)
class Budget:
    """The memory that remains for tables after fixed costs, and the capacities derived from it."""

    table_bytes: int

    @classmethod
    def from_config(cls, config: Config, *, has_history: bool = False) -> Budget:
        """Divide `memory_mb`. With `has_history`, deduct the history and any reservation for a model."""
        model_names = get_model_names(config)
        if has_history and reserves_model_memory(config):
            model_names.add("model")
        fixed_bytes = _compute_fixed_bytes(model_names, has_history=has_history)
        table_bytes = config.memory_mb * MIB - fixed_bytes
        if table_bytes < MIN_TABLE_BYTES:
            min_memory_mb = (fixed_bytes + MIN_TABLE_BYTES) // MIB
            raise CisaError(
                f"memory_mb: the enabled algorithms need at least {min_memory_mb}, got {config.memory_mb}"
            )
        return cls(table_bytes * (100 - RESERVED_PERCENT) // 100)

    @property
    def block_bytes(self) -> int:
        """The amount of a file to read at once."""
        return self.table_bytes // TABLE_BYTES_PER_BLOCK_BYTE

    @property
    def flow_capacity(self) -> int:
        return self._get_bytes(FLOW_PERCENT) // BYTES_PER_FLOW

    @property
    def contact_capacity(self) -> int:
        return self._get_bytes(CONTACT_PERCENT) // BYTES_PER_CONTACT

    @property
    def algorithm_bytes(self) -> int:
        return self._get_bytes(ALGORITHM_PERCENT)

    @property
    def source_capacity(self) -> int:
        row_bytes = compute_bytes_per_source(ASSUMED_FEATURE_COUNT, ASSUMED_CLASSIFIER_COUNT)
        return self._get_bytes(SOURCE_PERCENT) // (row_bytes + BYTES_PER_WINDOW + queue.BYTES_PER_SLOT)

    def _get_bytes(self, percent: int) -> int:
        return self.table_bytes * percent // 100

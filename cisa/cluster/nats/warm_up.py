"""The warm-up step of the kernels that only a cluster uses."""

import numpy as np

from cisa.bus.partitions import compute_partitions
from cisa.cluster.nats import packing
from cisa.cluster.nats.schema import BatchPart
from cisa.inputs.shedding import sample_connections
from cisa.records import RECORD


def warm_up_transport() -> None:
    """Run the packing and sampling kernels."""
    records = np.zeros(1, RECORD)
    ((partition, packed),) = packing.pack_records(records).items()
    packing.unpack_records({partition: BatchPart("", "", 0, 0, 0, 0, False, False, *packed)}, 0)
    compute_partitions([0], [0])
    sample_connections(records, np.empty((0, 2), np.int64))

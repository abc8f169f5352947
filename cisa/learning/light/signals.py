"""Signals: the verdicts of light models on a connection, with the fields that identify the connection.

They are all that the meta-model needs, so light models can run where the traffic is, and it elsewhere.
"""

import zlib
from compression import zstd
from dataclasses import dataclass

import msgspec
import numpy as np

from cisa.errors import CisaError
from cisa.features.connections.catalogue import CATALOGUE, BasicFeature
from cisa.features.connections.columns import Column, FeatureSource, Level
from cisa.learning.light.ensemble import VERDICT, Ensemble
from cisa.learning.model.costs import Costs, format_names
from cisa.learning.model.detector import Predictions
from cisa.learning.model.schema import Model
from cisa.records import RECORD, Array, Outcome, Records, select_fields, take_rows

MAX_SIGNALS_PER_MESSAGE = 2048  # with 64 light models, this is under 512 KiB before compression
_CONNECTION_FIELDS = (
    "time",
    "src_hi",
    "src_lo",
    "dst_hi",
    "dst_lo",
    "src_port",
    "dst_port",
    "proto",
    "outcome",
)
_FIRST_PACKET_FEATURES = {
    name: feature
    for name, feature in CATALOGUE.items()
    if isinstance(feature, BasicFeature) and feature.level == Level.FIRST_PACKET
}


@dataclass(frozen=True)
class _FirstPacketSource:
    """A `FeatureSource` of the features that `_CONNECTION_FIELDS` determine."""

    records: Records

    def __len__(self) -> int:
        return len(self.records)

    def fetch_column(self, name: str, rows: Array) -> Column:
        return _FIRST_PACKET_FEATURES[name].compute_column(take_rows(self.records, rows))


class SignalCodec:
    """Both ends of the exchange for one model. Not thread-safe."""

    def __init__(self, model: Model, costs: Costs | None = None) -> None:
        if not model.light_models:
            raise CisaError("only light models can run on sensors; use `cisa train --learner light`")
        direct_features = model.get_tested_features() - model.light_models.keys()
        if other_features := direct_features - _FIRST_PACKET_FEATURES.keys():
            raise CisaError(f"the meta-model tests {format_names(other_features)}, which no signal carries")
        self.ensemble = Ensemble(model, costs)
        self.checksum = zlib.crc32(msgspec.json.encode((model.light_models, model.stages, model.constructed)))
        fields = [(name, RECORD[name]) for name in _CONNECTION_FIELDS]
        self._dtype = np.dtype([*fields, ("verdicts", VERDICT, (self.ensemble.light_model_count,))])

    def compute_signals(self, source: FeatureSource, records: Records, is_eligible: Array) -> Records:
        """Run the light models on `source`, whose connections are `records`, and return the signals to send.

        Of the rows in the mask `is_eligible`, those that every light model accepts are omitted, unless the
        meta-model would flag them by their first packet alone.
        """
        verdicts = self.ensemble.run_light_models(source)
        is_signal = verdicts["class_index"].any(axis=1)
        silent_rows = np.flatnonzero(~is_signal & is_eligible)
        silent_source = _FirstPacketSource(take_rows(records, silent_rows))
        silent_predictions = self.ensemble.combine_verdicts(silent_source, verdicts[silent_rows])
        is_signal[silent_rows] = silent_predictions.decision > 0
        rows = np.flatnonzero(is_signal & is_eligible)
        signals = select_fields(take_rows(records, rows), self._dtype)
        signals["verdicts"] = verdicts[rows]
        return signals

    def encode_signals(self, signals: Records) -> bytes:
        """Compress `signals` by byte column, in which most values repeat."""
        return zstd.compress(signals.view(np.uint8).reshape(len(signals), self._dtype.itemsize).T.tobytes())

    def decode_signals(self, data: bytes) -> Records:
        """Invert `encode_signals`. Raise `ValueError` unless `data` has valid signals of this model."""
        itemsize = self._dtype.itemsize
        decompressor = zstd.ZstdDecompressor()
        try:
            content = decompressor.decompress(data, MAX_SIGNALS_PER_MESSAGE * itemsize + 1)
        except zstd.ZstdError as error:
            raise ValueError(f"the signals cannot be decompressed: {error}") from None
        if not decompressor.eof or not content or len(content) % itemsize:
            raise ValueError(
                f"expected 1 to {MAX_SIGNALS_PER_MESSAGE} signals of {itemsize} bytes, "
                f"got {len(content)} bytes"
            )
        signals = np.frombuffer(content, np.uint8).reshape(itemsize, -1).T.copy().view(self._dtype).ravel()
        if (max_outcome := signals["outcome"].max()) > max(Outcome):
            raise ValueError(f"outcome must be at most {max(Outcome):d}, got {max_outcome}")
        self.ensemble.validate_verdicts(signals["verdicts"])
        return signals

    def classify_signals(self, signals: Records) -> tuple[Records, Predictions]:
        """Return the connections of `signals`, and the meta-model's predictions for them."""
        records = select_fields(signals, RECORD)
        return records, self.ensemble.combine_verdicts(_FirstPacketSource(records), signals["verdicts"])

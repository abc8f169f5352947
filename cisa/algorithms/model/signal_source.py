"""A sensor's part of the `model` algorithm: it computes the features, and runs only the light models."""

from collections.abc import Iterator
from pathlib import Path

from cisa.algorithms.model.algorithm import ModelOptions, is_initiated_by_source, warm_up_detector
from cisa.algorithms.registry import wrap_plugin_errors
from cisa.config import Config, convert_section
from cisa.features.connections.timeline_streams import TimelineStreams
from cisa.inputs.table.flows import Events
from cisa.learning.light.signals import SignalCodec
from cisa.learning.model.costs import read_costs
from cisa.learning.model.schema import load_model
from cisa.records import Records, drop_marked


def load_signal_codec(config: Config) -> SignalCodec:
    """Load the model that `[algorithms.model]` names, and compile its kernels."""
    table = {key: value for key, value in config.algorithms["model"].items() if key != "enabled"}
    with wrap_plugin_errors("model"):
        options = convert_section(table, ModelOptions, "algorithms.model")
        model = load_model(Path(options.file))
        codec = SignalCodec(model, read_costs(Path(options.costs) if options.costs else None, model.costs))
        warm_up_detector(codec.ensemble, model)
    return codec


class SignalSource:
    """Conversion of connection events to signals, with the same windows as the `model` algorithm."""

    def __init__(self, codec: SignalCodec, answer_seconds: float) -> None:
        self.streams = TimelineStreams(codec.ensemble.model.constructed, answer_seconds)
        self.codec = codec

    def replace_codec(self, codec: SignalCodec) -> None:
        """Use the model of `codec` from now on, and retain the windows."""
        self.codec = codec
        self.streams.replace_definitions(codec.ensemble.model.constructed)

    def add_events(self, events: Events) -> None:
        self.streams.add_outcome_events(drop_marked(events.outcome_events))
        self.streams.add_end_events(drop_marked(events.end_events))

    def iter_signals(self, now: int | None = None, input_id: int = 0) -> Iterator[Records]:
        """Yield the signals of the connections whose windows are complete. `now` is a tick of `input_id`."""
        for batch in self.streams.iter_ready_batches(now, input_id):
            yield self.codec.compute_signals(batch, batch.records, is_initiated_by_source(batch.records))

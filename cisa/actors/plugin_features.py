"""Computation of plugin features in a separate thread, so that the data manager can time them out."""

import numpy as np

from cisa.actors.plugin_calls import PluginStallError, call_with_timeout
from cisa.features.catalogue import Contacts, Feature
from cisa.records import Array


class TimedFeatureRunner:
    def __init__(self, timeout: float) -> None:
        self.stalled: set[str] = set()
        self._timeout = timeout

    def __call__(self, feature: Feature, contacts: Contacts) -> Array:
        if feature.name in self.stalled:
            raise PluginStallError(f"it ran for over {self._timeout:g} s and is disabled until reload")
        try:
            return call_with_timeout(lambda: np.array(feature.compute(contacts), np.float32), self._timeout)
        except PluginStallError:
            self.stalled.add(feature.name)
            raise

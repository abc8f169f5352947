"""The runner of plugin features in a live process."""

from cisa.actors.plugin_calls import LIVE_TIMEOUT_SECONDS
from cisa.actors.plugin_features import TimedFeatureRunner


class PluginFeatureRunner(TimedFeatureRunner):
    def __init__(self) -> None:
        super().__init__(LIVE_TIMEOUT_SECONDS)

"""The `cisa compile` command."""

import logging
from functools import partial
from importlib.util import find_spec

from cisa.cli.options import ConfigFile
lazy from cisa.cluster.nats.warm_up import warm_up_transport
lazy from cisa.compiled.cache import get_cache_directory
lazy from cisa.compiled.parallel import WarmUpStep, load_kernels
lazy from cisa.config import load_config
lazy from cisa.daemon.warm_up import ALL_INPUT_STEPS, warm_up_actors, warm_up_analysis
lazy from cisa.history.open_segment import warm_up_history

log = logging.getLogger(__name__)


def compile_kernels(config_file: ConfigFile = None) -> None:
    """Compile for this machine now, so that analyze and run start at once."""
    config = load_config(config_file)
    steps: list[WarmUpStep] = [
        *ALL_INPUT_STEPS,
        warm_up_actors,
        warm_up_history,
        partial(warm_up_analysis, config),
    ]
    if find_spec("nats"):
        steps.append(warm_up_transport)
    with load_kernels(steps):
        directory = get_cache_directory()
    log.info("the compiled code is in %s", directory)

"""The `cisa export` command."""

import logging
from enum import StrEnum
from typing import Annotated

from typer import Option
lazy import msgspec

from cisa.cli.options import ConfigFile, CostsFile, ModelFile
lazy from cisa.config import load_config
lazy from cisa.learning.export.scripts import SURICATA, ZEEK, describe_unsupported_rules, generate_script
lazy from cisa.learning.export.text import iter_model_lines
lazy from cisa.learning.model.costs import format_names, read_costs
lazy from cisa.learning.model.schema import load_model

log = logging.getLogger(__name__)

MAX_WARNINGS = 20


class ExportFormat(StrEnum):
    ZEEK = "zeek"
    SURICATA = "suricata"
    TEXT = "text"


def export_model(
    model_file: ModelFile,
    export_format: Annotated[
        ExportFormat, Option("--to", help="A Zeek script, a Lua script for Suricata, or readable rules.")
    ],
    costs_file: CostsFile = None,
    config_file: ConfigFile = None,
) -> None:
    """Print a model as a Zeek script, a Suricata script or text."""
    model = load_model(model_file)
    model = msgspec.structs.replace(model, costs=read_costs(costs_file, model.costs))
    if export_format is ExportFormat.TEXT:
        print("\n".join(iter_model_lines(model)))
        return
    language = ZEEK if export_format is ExportFormat.ZEEK else SURICATA
    print(generate_script(model, language, load_config(config_file).answer_seconds), end="")
    if messages := describe_unsupported_rules(model, language):
        for message in messages[:MAX_WARNINGS]:
            log.warning("not translated: %s", message)
        log.warning(
            "%s cannot compute %s and treats those conditions as unknown. Rules listed in the script: %d",
            language.name,
            format_names(model.get_required_features() - language.features, 50),
            len(messages),
        )

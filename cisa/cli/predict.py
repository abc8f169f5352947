"""The `cisa predict` command."""

import sys

lazy import numpy as np
lazy import polars as pl

from cisa.cli.options import AsJson, ConfigFile, CostsFile, Data, ModelFile, Timezone, Year
lazy from cisa.cli.anomalies import predict_anomalies
lazy from cisa.cli.datasets import Dataset
lazy from cisa.learning.light.ensemble import create_detector
lazy from cisa.learning.model.costs import read_costs
lazy from cisa.learning.model.schema import detects_anomalies, load_model
lazy from cisa.offline.connections import get_connection_columns


def predict_classes(
    model_file: ModelFile,
    data: Data,
    costs_file: CostsFile = None,
    as_json: AsJson = False,
    config_file: ConfigFile = None,
    timezone: Timezone = None,
    year: Year = None,
) -> None:
    """Print the class of least expected cost for each record."""
    dataset = Dataset(data, None, config_file, timezone, year)
    if detects_anomalies(model_file):
        return predict_anomalies(model_file, dataset, as_json)
    model = load_model(model_file)
    detector = create_detector(model, read_costs(costs_file, model.costs))
    table, connections = dataset.read_rows(model)
    predictions = detector.predict(table)
    class_names = np.array(model.classes, object)[predictions.decision].tolist()
    if not as_json:
        print("\n".join(class_names))
        return
    distinct_rules, text_indices = np.unique(predictions.rule, return_inverse=True)
    rule_texts = pl.Series([detector.format_rule(rule) for rule in distinct_rules.tolist()], dtype=pl.String)
    prediction_columns = {
        "class": pl.Series(class_names),
        "confidence": predictions.confidence.round(4),
        "level": predictions.level,
        "rule": rule_texts.gather(text_indices),
    }
    connection_columns = {} if connections is None else get_connection_columns(connections).to_dict()
    for chunk in pl.DataFrame({**connection_columns, **prediction_columns}).iter_slices():
        sys.stdout.buffer.write(chunk.write_ndjson().encode())

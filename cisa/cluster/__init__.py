"""The daemon as sensors, workers and a console on a bus. docs/cluster.md describes it."""

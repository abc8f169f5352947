"""The compiled scanner, which parses every text format by interpreting its declaration."""

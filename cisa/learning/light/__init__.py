"""Light models: a small rule set per attack type, combined by a meta-model and updated batch by batch."""

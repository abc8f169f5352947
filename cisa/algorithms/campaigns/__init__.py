"""Detection of distributed scans: coordinated sources that each stay below the per-source thresholds."""

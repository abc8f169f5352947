"""The routes and pages of resolutions, notes, silences, blocks and the audit trail."""

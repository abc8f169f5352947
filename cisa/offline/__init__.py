"""The scheduler for finite input, and its reports."""

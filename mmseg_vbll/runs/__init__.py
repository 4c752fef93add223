"""The folder that a run writes: its names, records and table, and how a run continues."""

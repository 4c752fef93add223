"""The `decide` command."""

"""Argument parsing and exit codes. Heavy libraries are imported only after parsing."""

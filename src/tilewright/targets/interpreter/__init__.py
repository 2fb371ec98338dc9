"""Runs the IR that is emitted, for any capability table, and checks every rule that it can."""

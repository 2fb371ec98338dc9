"""The arithmetic of epilogues and of `lang`, as IR. `docs/operations.md` has its table of types."""

"""Access, reorder and reduce plans, made from a view and a target's capability table."""

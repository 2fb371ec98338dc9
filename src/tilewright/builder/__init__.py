"""The way kernels are written: tile statements, which the planner turns into instructions."""

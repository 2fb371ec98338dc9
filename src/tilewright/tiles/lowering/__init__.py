"""From a tile program to the IR of one subgroup, by the builder and the planner."""

"""Differential fuzzing: random calls by random schedules, held against float64."""

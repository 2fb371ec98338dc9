"""What schedules need to know about a view: its order in memory, its windows, its footprint."""

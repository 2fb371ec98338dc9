"""Windows that slide along the sum, as a weight gradient's do."""

"""Any tile program that leaves its tiles and instructions open, as those of `lang` do."""

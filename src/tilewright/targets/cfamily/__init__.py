"""The printer that C-like kernel languages share."""

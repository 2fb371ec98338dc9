"""The public functions: their signatures, their argument checks and their messages."""

"""Pictures of what the compiler did, and of how fast it ran."""

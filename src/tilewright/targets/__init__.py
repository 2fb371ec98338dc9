"""One folder for each machine: a capability table, an emitter and a launcher."""

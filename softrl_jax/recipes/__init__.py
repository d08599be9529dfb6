"""Each experiment's wiring and default config."""

"""Tasks: their data, rules and exact rewards."""

"""Commands: each parses flags and calls a recipe."""

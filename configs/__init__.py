"""Configs: each changes a few of a recipe's defaults."""

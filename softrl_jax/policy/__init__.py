"""Sampling and log-probabilities, for any model."""

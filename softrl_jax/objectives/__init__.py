"""Losses and reward arithmetic: arrays in, arrays out."""

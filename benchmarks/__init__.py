"""Timings, taken through the interfaces that users call."""

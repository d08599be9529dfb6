"""Plots, tables and pages made from a run's folder."""

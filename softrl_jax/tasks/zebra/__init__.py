"""Zebra puzzles: clues, the solver, the generator, files, and the two encodings."""

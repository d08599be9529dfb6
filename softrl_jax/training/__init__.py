"""State, steps, the one loop, the mesh, and the run folder."""

"""RL post-training in JAX for when pass/fail rewards are too sparse."""

"""The same GRPO step in other libraries. Each runs in an environment of its own."""

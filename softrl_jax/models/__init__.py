"""The decoder, its trunk-and-branch attention, LoRA, and Hugging Face import and export."""

"""vLLM's MoE blocks as the audit sees them, and the hooks that run it after every load."""

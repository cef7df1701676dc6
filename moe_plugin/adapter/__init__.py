"""What the plugin builds on vLLM's internals: its layers, its seams and the CPU host."""

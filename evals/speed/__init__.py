"""The speed benchmark: our layer and routing against every peer, and `vllm serve` on and off."""

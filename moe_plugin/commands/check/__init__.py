"""`moe-plugin check`: will vLLM's MoE blocks be right for this deployment? It needs no GPU."""

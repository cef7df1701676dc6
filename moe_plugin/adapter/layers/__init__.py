"""Our subclasses of vLLM's routers, experts and runner, and the choice of who computes what."""

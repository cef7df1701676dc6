"""Our logger. vLLM configures only the loggers under its own name."""

import logging

logger = logging.getLogger("vllm.moe_plugin")

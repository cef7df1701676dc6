"""`moe-plugin check`: will vLLM route this model right? From its config alone, with no GPU."""

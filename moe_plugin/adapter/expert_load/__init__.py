"""Counting the tokens that each expert gets, in vLLM's workers (`MOE_PLUGIN_LOAD=1`)."""

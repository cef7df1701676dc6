"""A vLLM platform on which the official CUDA wheel serves with no GPU, to try and to test.

vLLM's own CPU platform needs kernels that only its CPU build has. This package supplies them in
plain PyTorch, and makes vLLM build the MoE layers that it would build on a GPU. It is the same in
every `MOE_PLUGIN_MODE`, and its stand-ins share no routing or experts code with the plugin's ops.
"""

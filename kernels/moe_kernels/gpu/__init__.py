"""The Triton kernels, each beside its launcher. `layer` chains them into the ops."""

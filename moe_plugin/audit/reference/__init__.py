"""What a MoE block should compute: transformers' block, the model's own code, or the config's keys.

Each is a `base.Reference`, built on the meta device. Weights are handed to it for each call.
"""

"""The audit: compare each MoE block with the model's own reference, and act on what is found.

It sees a served block only as a `site.Site`, and never imports vLLM. `verdict` is the way in.
"""

"""The audit: measure the factor that reaches each MoE block's output, and act on what is found.

`trigger` runs it after every load. `verdict` compares what `expectation` asks for with what
`measure` finds, and lets `repairs` mend what is certain.
"""

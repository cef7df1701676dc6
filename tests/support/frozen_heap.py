"""Importing this takes all that has been imported so far out of the garbage collector's sight.

vLLM asks for a collection several times in each start, and each would walk a million objects.
"""

import gc

gc.freeze()

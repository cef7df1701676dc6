"""Block-FP8 kernels in Gluon, which need Hopper's asynchronous matrix instructions."""

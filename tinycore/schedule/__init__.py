"""From a graph of tensor ops to an ordered list of kernels. `pipeline.py` lists the passes."""

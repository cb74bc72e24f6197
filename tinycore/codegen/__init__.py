"""From a kernel to a linear program for one target. `pipeline.py` lists the passes."""

"""Tensor, one file a topic, and what turns its lazy graphs into work: realize, gradients, the JIT."""

"""Tensor, one file a topic, and what works on its lazy graphs: realize, gradients, the JIT."""

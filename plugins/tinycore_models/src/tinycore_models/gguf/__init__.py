"""GGUF, the file format of llama.cpp: one file with a model's settings, tokenizer and weights."""

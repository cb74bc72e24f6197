"""The intermediate representation: one node type, its rewrite engine, its spec and its text."""

"""A GPU in software, for machines that have none."""

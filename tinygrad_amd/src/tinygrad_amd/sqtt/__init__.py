"""Thread traces: `SQTT=1` records what the waves of each shader engine do, cycle by cycle."""

"""The AMD back end of tinycore: RDNA and CDNA, with no ROCm and no system compiler."""

"""The Qualcomm back ends of tinycore: Adreno GPUs and the Hexagon DSP."""

"""`tinycore nv-report`: the conformance kit and a benchmark, for whoever has the hardware."""

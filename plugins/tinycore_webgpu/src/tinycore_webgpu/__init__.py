"""The WebGPU back end of tinycore. It has no API of its own: use the device `WEBGPU`."""

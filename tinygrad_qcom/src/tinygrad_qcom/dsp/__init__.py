"""The Hexagon DSP: the device `DSP`."""

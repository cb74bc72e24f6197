"""The CPU back end of tinycore. It is found through its entry point, as the device `CPU`."""

"""The command that an owner of the hardware runs."""

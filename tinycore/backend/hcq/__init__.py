"""The base for devices with hardware command queues. `docs/queues.md` walks through a driver."""

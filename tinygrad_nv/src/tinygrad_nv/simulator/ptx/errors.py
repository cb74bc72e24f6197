"""What the simulator refuses, where hardware would fault, hang or give a result by luck."""


class SimulatorError(RuntimeError):
    """A program did something that is not allowed, or that the simulator does not know."""


class AddressFault(SimulatorError):
    """An access outside all memory that it may touch."""


class MisalignedAddress(AddressFault):
    """An access whose address is no multiple of its size."""


class Race(SimulatorError):
    """Accesses to shared memory whose order nothing fixes."""


class Hang(SimulatorError):
    """A launch that does not end."""

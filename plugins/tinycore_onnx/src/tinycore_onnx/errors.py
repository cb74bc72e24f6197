"""The one error of this package."""


class OnnxError(ValueError):
    """A model cannot be loaded, or cannot run on the given inputs. The message says why."""

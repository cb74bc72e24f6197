"""The conformance kit: checks that a back end does what the core expects of it."""

from tinycore.testing.checks import CheckResult
from tinycore.testing.runner import check_device, conformance_test
from tinycore.testing.transformer import transformer_losses
from tinycore.testing.vision import mobilenet

__all__ = ["CheckResult", "check_device", "conformance_test", "mobilenet", "transformer_losses"]

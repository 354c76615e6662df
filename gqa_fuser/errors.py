"""The exceptions of the public API."""


class GqaFuserError(Exception):
    """Base of every error that gqa-fuser raises on purpose. Nothing was written."""


class InputError(GqaFuserError):
    """The model, or a file beside it, cannot be used."""


class UsageError(GqaFuserError):
    """The options contradict each other, the target or the model."""


class OutputError(GqaFuserError):
    """The result could not be written. Any earlier output is intact."""


class VerificationError(GqaFuserError):
    """The rewritten model does not compute what the original does."""

"""Exceptions whose messages are written for users."""


class InputError(ValueError):
    """A file, array or option is invalid. The message is one line and names the cause."""


class BadFrameError(InputError):
    """The samples of one frame are invalid. Other frames of the recording may still be valid."""


class UnexplainedFrameError(BadFrameError):
    """A frame contains a signal that neither the forward model nor reciprocity predicts."""


class DivergedError(BadFrameError):
    """A sampler diverged: its estimate is outside the range of real echo amplitudes."""

"""The paper's test without ground truth: recover from a subset of transmits, predict the rest."""

from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.sequences import interleaved
from dbrefocus.errors import InputError
from dbrefocus.imaging import metrics
from dbrefocus.kernels import select_kernels


class HoldoutSplit:
    """A split of `acquisition` into `input_transmit_count` evenly spaced transmits and the rest.

    Attributes:
        input_indices: The transmits to recover from.
        holdout_indices: The transmits to predict.
        acquisition: The acquisition of the input transmits.
    """

    def __init__(self, acquisition: Acquisition, input_transmit_count: int) -> None:
        total_count = acquisition.n_transmits
        if not 1 <= input_transmit_count < total_count:
            raise InputError(
                f"cannot keep {input_transmit_count} of {total_count} transmits: "
                "at least one must be kept, and one left to predict"
            )
        self.input_indices = interleaved(input_transmit_count, total_count)
        self.holdout_indices = sorted(set(range(total_count)) - set(self.input_indices))
        self.acquisition = acquisition.select(self.input_indices)
        self._holdout_encoding = Encoding(
            acquisition.select(self.holdout_indices),
            select_kernels("cpu"),
            window=self.acquisition.to_multistatic(),
        )

    def score_prediction(self, recovered: Tensor, frame: Tensor) -> dict[str, float]:
        """Return the channel metrics of the predicted holdout transmits.

        Args:
            recovered: The multistatic data recovered from the input transmits.
            frame: All transmits, as (transmit, sample, receiver).
        """
        predicted = self._holdout_encoding.forward(recovered.cpu())
        measured = self._holdout_encoding.apply_receive_mask(frame[self.holdout_indices])
        return metrics.compute_channel_metrics(predicted, measured)

"""The public wave operator: checked, batched and differentiable views of a `ScatteringOperator`."""

from torch import Tensor

from dbrefocus.engine.operators.interface import ScatteringOperator
from dbrefocus.engine.operators.linear_operator import LinearOperator, TensorSpace


class WaveOperator:
    """Call it for HG, from a complex image (..., row, column) to a frame.

    Attributes:
        adjoint: The `LinearOperator` (HG)ᴴ.
        scatter: The `LinearOperator` G, from an image to multistatic data.
        shape: The image's (row, column).
        positions_m: The pixels' positions, as (row, column, xyz).
        field_of_view_mask: Boolean (row, column): the pixels whose echo reaches the record.
    """

    def __init__(self, operator: ScatteringOperator) -> None:
        encoding, bins = operator.encoding, operator.band.bins
        fourier, device = encoding.fourier, encoding.kernels.device
        self.calibration = operator.calibration
        self.shape = tuple(operator.grid.shape)
        self.positions_m = operator.grid.positions_m
        self.field_of_view_mask = operator.grid.field_of_view_mask

        def predict_frames(images: Tensor) -> Tensor:
            return encoding.apply_receive_mask(operator.forward(images))

        def predict_multistatic(images: Tensor) -> Tensor:
            spectra = operator.scatter(images)
            return fourier.compute_signal(spectra, encoding.multistatic.n_samples, bins)

        # The operator's adjoints count each stored bin once, and each RF bin has a conjugate.
        def backproject_frames(frames: Tensor) -> Tensor:
            images = operator.adjoint(encoding.apply_receive_mask(frames))
            return images * fourier.bins_per_frequency

        def backproject_multistatic(multistatic: Tensor) -> Tensor:
            images = operator.scatter_adjoint(fourier.compute_spectrum(multistatic, bins))
            return images * fourier.bins_per_frequency

        image_space = TensorSpace("an image (row, column)", self.shape, encoding.matrix.dtype)
        frame_space = TensorSpace.from_acquisition(encoding.acquisition)
        multistatic_space = TensorSpace.from_multistatic(encoding.multistatic)
        self.forward = LinearOperator(
            image_space, frame_space, device, predict_frames, backproject_frames
        )
        self.adjoint = self.forward.adjoint
        self.scatter = LinearOperator(
            image_space, multistatic_space, device, predict_multistatic, backproject_multistatic
        )

    def __call__(self, image: Tensor) -> Tensor:
        """Return the frame HG·image."""
        return self.forward(image)

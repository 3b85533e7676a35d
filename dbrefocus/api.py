"""The names that the package itself offers."""

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.flow.options import FlowOptions
from dbrefocus.engine.method import Model
from dbrefocus.engine.operators.linear_operator import LinearOperator
from dbrefocus.engine.operators.wave_operator import WaveOperator
from dbrefocus.engine.plan import Plan
from dbrefocus.engine.preprocessing.layout import Layout, Setup
from dbrefocus.engine.result import Recovery
from dbrefocus.engine.wave.solver.variance_map import VarianceState
from dbrefocus.engine.wave.transmit_chooser import TransmitChooser
from dbrefocus.errors import DivergedError, InputError, UnexplainedFrameError
from dbrefocus.imaging.beamformer import Beamformer
from dbrefocus.io.arrus import from_arrus
from dbrefocus.io.verasonics.setup import from_verasonics
from dbrefocus.kernels import Kernels
from dbrefocus.realtime.output import Output
from dbrefocus.realtime.scanner import Scanner
from dbrefocus.verify import verify_kernels

__all__ = [
    "Acquisition",
    "Beamformer",
    "Calibration",
    "DivergedError",
    "FlowOptions",
    "ImageGrid",
    "InputError",
    "Kernels",
    "Layout",
    "LinearOperator",
    "Model",
    "Output",
    "Plan",
    "Recovery",
    "Scanner",
    "Setup",
    "TransmitChooser",
    "UnexplainedFrameError",
    "VarianceState",
    "WaveOperator",
    "from_arrus",
    "from_verasonics",
    "verify_kernels",
]

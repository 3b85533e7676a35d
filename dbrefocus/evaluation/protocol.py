"""The cases of each experiment, and the presets of the `evaluate` command."""

import math
from dataclasses import dataclass, replace
from itertools import product

from dbrefocus.engine.flow.options import SAMPLERS
from dbrefocus.engine.linear.decoders import LINEAR_METHODS
from dbrefocus.engine.plan import WAVE_METHODS
from dbrefocus.engine.sequences import TRANSMIT_FAMILIES

PAPER_EXPERIMENTS = "zeta", "transmits", "snr", "variance", "held-out"
#: The media of two experiments that are not in the paper, and run only on request.
MEDIA = {"tissue": ("uniform", "wall", "reverberant wall"), "motion": ("moving",)}
EXPERIMENTS = *PAPER_EXPERIMENTS, *MEDIA, "next-transmit"
METHODS = *WAVE_METHODS, *SAMPLERS, *LINEAR_METHODS
#: `wave` on the beams that `TransmitChooser` selects from a frame of evenly spaced beams.
ADAPTIVE_TRANSMIT_METHOD = "chosen"
#: The linear decoders to compare with. "oracle" is Tikhonov with γ selected by the ground truth.
BASELINES = "adjoint", "ramp", "oracle"
SNR_DB = 10.0

_TRANSMIT_COUNTS = 1, 2, 4, 8, 16, 32, 64, 80
_SNR_FAMILIES = "focused", "hadamard"
#: The (family, transmit count) pairs and the SNR of the experiments in `MEDIA`.
_MEDIUM_SEQUENCES = ("random", 4), ("random", 16), ("diverging", 8)
_MEDIUM_SNR_DB = 20.0


@dataclass(frozen=True, order=True)
class ExperimentCase:
    """One recovery. A case that belongs to several experiments is scored once."""

    split: str  # "tuning" or "test"; no scene is in both
    frame: int  # the index of the scene in its split
    family: str
    transmits: int
    snr_db: float
    method: str
    draws: int = 0  # the number of posterior samples whose standard deviation is scored
    zeta: float = 0.0  # of `dps` in the ζ sweep; 0 for test frames, which use the sweep's best
    medium: str = ""  # a value from `MEDIA`, or empty for the paper's medium

    @property
    def name(self) -> str:
        """The field values, joined for use in a file name."""
        return "_".join(map(str, vars(self).values())).rstrip("_").replace(" ", "-")


@dataclass(frozen=True)
class EvaluationProtocol:
    """The settings of an evaluation. The defaults are the paper's.

    Fields that end in `counts` hold transmit counts.
    """

    experiments: tuple[str, ...] = PAPER_EXPERIMENTS
    methods: tuple[str, ...] = ("wave", "dps")
    n_elements: int = 80
    n_samples: int = 512
    tuning_frames: int = 50
    test_frames: int = 100
    families: tuple[str, ...] = TRANSMIT_FAMILIES
    counts: tuple[int, ...] = _TRANSMIT_COUNTS
    snrs_db: tuple[float, ...] = (-20.0, -10.0, 0.0, 10.0, 20.0, math.inf)
    snr_counts: tuple[int, ...] = (32, 80)
    held_out_counts: tuple[int, ...] = (8, 16, 32, 64)
    variance_families: tuple[str, ...] = TRANSMIT_FAMILIES
    variance_counts: tuple[int, ...] = _TRANSMIT_COUNTS
    draws: int = 16  # posterior samples for each variance estimate
    zetas: tuple[float, ...] = (0.05, 0.1, 0.2, 0.35, 0.5, 0.8, 1.2, 2.0)
    dps_steps: int = 1000
    flow_samples: int = 8  # posterior samples averaged for a sampler's mean
    #: The (family, transmit count, SNR in dB) conditions that samplers run on. Empty means all.
    flow_cases: tuple[tuple[str, int, float], ...] = ()

    def build_cases(self, experiment: str) -> list[ExperimentCase]:
        """Return the cases of `experiment`, which is one of `EXPERIMENTS`."""
        if experiment == "zeta":
            return self._build_zeta_cases()
        if experiment == "next-transmit":
            return self._build_next_transmit_cases()
        if experiment in MEDIA:
            return self._build_medium_cases(MEDIA[experiment])
        return self._build_sweep_cases(experiment)

    def _build_zeta_cases(self) -> list[ExperimentCase]:
        n_transmits = min(16, self.n_elements)
        return [
            ExperimentCase("tuning", frame_index, "random", n_transmits, SNR_DB, "dps", zeta=zeta)
            for frame_index, zeta in product(range(self.tuning_frames), self.zetas)
        ]

    def _build_next_transmit_cases(self) -> list[ExperimentCase]:
        methods = "wave", ADAPTIVE_TRANSMIT_METHOD
        combinations = product(range(self.test_frames), (4, 8), methods)
        return [
            ExperimentCase("test", frame_index, "focused", n_transmits, SNR_DB, method)
            for frame_index, n_transmits, method in combinations
        ]

    def _build_medium_cases(self, media: tuple[str, ...]) -> list[ExperimentCase]:
        methods = [name for name in (*self.methods, *BASELINES) if name not in SAMPLERS]
        combinations = product(
            range(self.test_frames), media, _MEDIUM_SEQUENCES, dict.fromkeys(methods)
        )
        return [
            ExperimentCase(
                split="test",
                frame=frame_index,
                family=family,
                transmits=n_transmits,
                snr_db=_MEDIUM_SNR_DB,
                method=method,
                draws=self.draws if method in WAVE_METHODS else 0,
                medium=medium,
            )
            for frame_index, medium, (family, n_transmits), method in combinations
            if n_transmits <= self.n_elements
        ]

    def _build_sweep_cases(self, experiment: str) -> list[ExperimentCase]:
        """Return the cases of a sweep over families, transmit counts and SNRs."""
        if experiment == "variance":
            methods = [name for name in self.methods if name not in LINEAR_METHODS]
            sample_count = self.draws
        else:
            methods = [*self.methods, *BASELINES]
            sample_count = 0
        holdout_counts = tuple(count for count in self.held_out_counts if count < self.n_elements)
        families, requested_counts, snrs_db = {
            "transmits": (self.families, self.counts, (SNR_DB,)),
            "snr": (_SNR_FAMILIES, self.snr_counts, self.snrs_db),
            "variance": (self.variance_families, self.variance_counts, (SNR_DB,)),
            "held-out": (self.families, holdout_counts, (SNR_DB,)),
        }[experiment]
        transmit_counts = sorted({min(count, self.n_elements) for count in requested_counts})

        cases = []
        for condition in product(families, transmit_counts, snrs_db):
            family, n_transmits, snr_db = condition
            if family not in self.families:
                continue
            includes_samplers = not self.flow_cases or condition in self.flow_cases
            cases += [
                ExperimentCase("test", index, family, n_transmits, snr_db, method, sample_count)
                for index, method in product(range(self.test_frames), dict.fromkeys(methods))
                if includes_samplers or method not in SAMPLERS
            ]
        return cases


#: Fewer steps need a larger ζ, because the total guidance is proportional to their product.
_SHORT_DPS_PROTOCOL = EvaluationProtocol(
    methods=("wave",),
    tuning_frames=1,
    zetas=(0.35, 3.0, 10.0, 30.0),
    dps_steps=16,
    flow_samples=1,
    draws=4,
    variance_families=_SNR_FAMILIES,
)
PRESETS = {
    "quick": replace(
        _SHORT_DPS_PROTOCOL,
        n_samples=96,
        test_frames=2,
        counts=(2, 8, 32),
        snr_counts=(32,),
        snrs_db=(-10.0, 10.0, math.inf),
        held_out_counts=(8, 32),
        variance_counts=(2, 8),
        zetas=(0.35, 3.0, 30.0),
    ),
    "cpu": replace(
        _SHORT_DPS_PROTOCOL,
        methods=("wave", "flower"),
        test_frames=3,
        variance_counts=(2, 8, 32),
        flow_cases=(
            *((family, count, SNR_DB) for family in _SNR_FAMILIES for count in (4, 80)),
            ("random", 16, SNR_DB),
            ("hadamard", 80, math.inf),
        ),
    ),
    "gpu": EvaluationProtocol(
        tuning_frames=1, test_frames=3, flow_samples=2, families=("random",), counts=(4, 16)
    ),
    "paper": EvaluationProtocol(),
}

"""Simulating, recovering and scoring one experiment case."""

import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.flow.options import SAMPLERS, FlowOptions
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.plan import Plan
from dbrefocus.engine.wave.transmit_chooser import TransmitChooser
from dbrefocus.errors import DivergedError
from dbrefocus.evaluation.held_out import HoldoutSplit
from dbrefocus.evaluation.oracle import select_oracle_gamma
from dbrefocus.evaluation.protocol import (
    ADAPTIVE_TRANSMIT_METHOD,
    EvaluationProtocol,
    ExperimentCase,
)
from dbrefocus.evaluation.subject import Subject
from dbrefocus.evaluation.uncertainty import compute_uncertainty_scores
from dbrefocus.imaging import metrics
from dbrefocus.imaging.beamformer import Beamformer, ImageGrid
from dbrefocus.kernels import select_kernels
from dbrefocus.simulation.noise import add_noise

#: The `Plan` method of each evaluation method, where the names differ.
_PLAN_METHODS = {
    "oracle": "tikhonov",
    ADAPTIVE_TRANSMIT_METHOD: "wave",
    **dict.fromkeys(SAMPLERS, "flow"),
}


class Scorer:
    """Scores experiment cases. It caches one scene and one family, so sorted cases run fastest.

    Args:
        protocol: The settings of the evaluation.
        probe: The multistatic acquisition to simulate.
        checkpoint_paths: The checkpoints that replace shipped weights, by `Plan` method.
        device: Where recovery and beamforming run.
    """

    def __init__(
        self,
        protocol: EvaluationProtocol,
        probe: Acquisition,
        checkpoint_paths: dict[str, Path],
        device: torch.device,
    ) -> None:
        self._protocol = protocol
        self._probe = probe
        self._checkpoint_paths = checkpoint_paths
        self._kernels = select_kernels(device)
        self._get_subject = lru_cache(maxsize=1)(self._simulate_subject)
        self._get_beamformer = lru_cache(maxsize=1)(self._build_beamformer)
        self._get_clean_frame = lru_cache(maxsize=1)(Subject.simulate_frame)
        self._get_holdout_split = lru_cache(maxsize=1)(HoldoutSplit)

    def __call__(self, case: ExperimentCase, zeta: float | None) -> dict[str, Any]:
        """Return the scores of `case`. `zeta` applies to a `dps` case that has no ζ itself."""
        subject, true_image = self._get_subject(case.split, case.frame, case.medium)
        beamformer = self._get_beamformer(subject.probe)
        # The seed does not depend on the method, so every method gets the same noise.
        seed = zlib.crc32(f"{subject.seed} {case.family} {case.transmits}".encode())
        acquisition, frame = self._simulate_measurement(subject, case, seed)

        gamma = None
        if case.method == "oracle":
            gamma = select_oracle_gamma(Encoding(acquisition, self._kernels), frame, subject.truth)
        plan = self.build_plan(acquisition, case.method, case.zeta or zeta, gamma)
        default_sample_count = self._protocol.flow_samples if case.method in SAMPLERS else 0
        try:
            recovery = plan(frame, case.draws or default_sample_count, seed)
        except DivergedError:
            return {"backend": plan.backend, "diverged": True}

        image = beamformer(recovery.mean)
        scores: dict[str, Any] = {
            "backend": recovery.backend,
            "gamma": recovery.estimates.get("gamma"),
            **metrics.compute_channel_metrics(recovery.mean, subject.truth),
            "psnr_db": metrics.compute_psnr_db(image, true_image),
            "ssim": metrics.compute_ssim(image, true_image),
        }
        if case.draws:
            scores |= compute_uncertainty_scores(beamformer, recovery, subject.truth)
        elif self._is_holdout_case(subject, case):
            scores |= self._score_holdout(subject, case, recovery.mean)
        if recovery.velocity_m_s is not None and plan.velocity_grid:
            scores["velocity_error"] = subject.compute_velocity_error(
                recovery.velocity_m_s, plan.velocity_grid
            )
        return scores

    def build_plan(
        self,
        acquisition: Acquisition,
        method: str,
        zeta: float | None = None,
        gamma: float | None = None,
    ) -> Plan:
        """Return the plan of an evaluation `method`. `zeta` is for `dps`, `gamma` for Tikhonov."""
        flow_options = None
        if method == "dps":
            flow_options = FlowOptions("dps", self._protocol.dps_steps, zeta=zeta)
        elif method in SAMPLERS:
            flow_options = FlowOptions()
        plan_method = _PLAN_METHODS.get(method, method)
        return Plan(
            acquisition,
            plan_method,
            device=self._kernels,
            gamma=gamma,
            weights=self._checkpoint_paths.get(plan_method),
            flow=flow_options,
        )

    def _simulate_measurement(
        self, subject: Subject, case: ExperimentCase, seed: int
    ) -> tuple[Acquisition, Tensor]:
        """Return the acquisition and the noisy frame that `case` recovers from."""
        acquisition, clean_frame = self._get_clean_frame(subject, case.family, case.transmits)
        frame = add_noise(clean_frame, case.snr_db, seed)
        if case.method != ADAPTIVE_TRANSMIT_METHOD:
            return acquisition, frame
        candidates, candidate_frame = subject.simulate_full_sequence(case.family)
        initial_recovery = self.build_plan(acquisition, ADAPTIVE_TRANSMIT_METHOD)(frame)
        indices = TransmitChooser(candidates)(initial_recovery, case.transmits)
        # New noise, with the same power as in the evenly spaced frame.
        noise = add_noise(clean_frame, case.snr_db, seed + 1) - clean_frame
        return candidates.select(indices), candidate_frame[indices] + noise

    def _is_holdout_case(self, subject: Subject, case: ExperimentCase) -> bool:
        return (
            not case.medium
            and case.method != ADAPTIVE_TRANSMIT_METHOD
            and case.transmits in self._protocol.held_out_counts
            and case.transmits < subject.probe.n_elements
        )

    def _score_holdout(
        self, subject: Subject, case: ExperimentCase, recovered: Tensor
    ) -> dict[str, float]:
        full_acquisition, clean_frame = subject.simulate_full_sequence(case.family)
        split = self._get_holdout_split(full_acquisition, case.transmits)
        scores = split.score_prediction(recovered, clean_frame)
        return {f"held_out_{name}": value for name, value in scores.items()}

    def _simulate_subject(
        self, split: str, frame_index: int, medium: str
    ) -> tuple[Subject, Tensor]:
        """Return the subject and the beamformed image of its ground truth."""
        subject = Subject(self._probe, split, frame_index, medium)
        return subject, self._get_beamformer(subject.probe)(subject.truth)

    def _build_beamformer(self, probe: Acquisition) -> Beamformer:
        # The default grid is finer laterally than axially, so every second column is sufficient.
        default_grid = ImageGrid.from_acquisition(probe)
        grid = ImageGrid(default_grid.x_m[::2], default_grid.z_m, default_grid.inside[:, ::2])
        return Beamformer(
            probe, grid, pressure_field=True, matched_filter=False, device=self._kernels
        )

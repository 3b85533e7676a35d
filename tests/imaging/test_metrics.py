"""The error metrics of channel data and of B-mode images."""

import math

import pytest
import torch

from dbrefocus.imaging import metrics
from tests.support import make_gaussian_noise


def test_channel_metrics_have_expected_response_to_phase_gain_and_noise():
    truth = make_gaussian_noise(200_000)
    noise = make_gaussian_noise(200_000, seed=1)
    assert metrics.correlation(2j * truth, truth) == pytest.approx(1)
    assert metrics.correlation(truth.conj(), truth) < 0.01
    assert metrics.correlation(truth + noise, truth) == pytest.approx(math.sqrt(0.5), abs=0.005)
    assert metrics.nmse_db(1.1 * truth, truth) == pytest.approx(-20, abs=1e-3)
    compensated_nmse_db = metrics.nmse_db(3j * (truth + noise), truth, compensate_gain=True)
    assert compensated_nmse_db == pytest.approx(-3, abs=0.1)


def test_image_metrics_use_50_db_range_after_normalisation():
    truth = torch.logspace(0, -2, 100).expand(100, 100).clone()
    attenuated = truth.clone()
    attenuated[50:] *= 10 ** (-5 / 20)
    mean_squared_error = 12.5  # 5 dB in half of the pixels
    expected_psnr_db = 10 * math.log10(50**2 / mean_squared_error)
    actual_psnr_db = metrics.compute_psnr_db(7 * attenuated, truth)
    assert actual_psnr_db == pytest.approx(expected_psnr_db, abs=0.01)
    assert metrics.compute_ssim(7 * truth, truth) == pytest.approx(1, abs=1e-4)
    assert metrics.compute_ssim(make_gaussian_noise(100, 100), truth) < 0.2
    assert metrics.bmode_db(torch.zeros(3, 3)).unique().tolist() == [-50]

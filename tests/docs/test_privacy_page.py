"""The figures and formulas of docs/privacy.md match the implementation."""

import re
from fractions import Fraction

import numpy as np
import pytest
from support.common import MONTHLY, PROJECT_ROOT, make_collection
from support.dap import make_dap_collection

from client_sdk.privacy.accounting import convert_epsilon_to_rho
from client_sdk.privacy.aggregate_noise import DiscreteGaussianNoise, DiscreteLaplaceNoise

PAGE = (PROJECT_ROOT / "docs/privacy.md").read_text("utf-8")


def test_k_ary_parameter_table_matches_calibration():
    rows = re.findall(r"^\| (\d+) \| (\d+) \| (\d+) \| (0\.\d+) \|$", PAGE, re.MULTILINE)
    assert len(rows) == 5
    for attribute_count, epsilon, k, p in rows:
        mechanism = make_collection(int(attribute_count), epsilon=int(epsilon)).groups[0].mechanism
        assert (mechanism.k, f"{mechanism.p:.4f}") == (int(k), p)


def test_noise_table_matches_calibration():
    rows = re.findall(r"^\| (\d+) \| (0\.\d+) \| ([\d.]+) \| ([\d.]+) \|$", PAGE, re.MULTILINE)
    assert len(rows) == 3
    for budget, rho, scale, sigma in rows:
        noise = make_dap_collection(16, budget=int(budget), **MONTHLY).task.noise
        assert f"{float(convert_epsilon_to_rho(Fraction(budget))):.5f}" == rho
        assert f"{float(noise.scale):.1f}" == scale
        gaussian = DiscreteGaussianNoise.calibrate(Fraction(budget), 16, 24)
        assert f"{float(gaussian.scale):.1f}" == sigma


@pytest.mark.parametrize("scale", [0.5, 2, 16])
def test_renyi_divergence_matches_formula_and_bound(scale):
    x = 1 / scale
    log_pmf = np.log(np.tanh(x / 2)) - abs(np.arange(-2000, 2001)) * x
    for order in (1.01, 2, 10, 50):
        terms = order * log_pmf[1:] + (1 - order) * log_pmf[:-1]
        divergence = np.logaddexp.reduce(terms) / (order - 1)
        formula = np.log(np.cosh((order - 0.5) * x) / np.cosh(x / 2)) / (order - 1)
        assert np.isclose(divergence, formula)
        assert formula <= order * DiscreteLaplaceNoise(Fraction(scale)).rho

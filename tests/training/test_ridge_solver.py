"""Incremental ridge regression."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from emocnn.training.ridge_solver import RidgeRegression


def test_incremental_fit_with_missing_targets_matches_scikit_learn():
    rng = np.random.default_rng(0)
    rows, targets = rng.normal(50, 2, (90, 7)), rng.normal(size=(90, 3))
    weights, targets[::4, 1] = rng.uniform(0.5, 2, 90), np.nan
    batches = (torch.tensor(array).float().split(40) for array in (rows, targets, weights))
    ridge = RidgeRegression()
    for batch in zip(*batches, strict=True):
        ridge.add_rows(*batch)
    matrix, bias = ridge.solve(5, torch.eye(7))
    for column, is_rated in enumerate(np.isfinite(targets).T):
        expected = Ridge(5).fit(rows[is_rated], targets[is_rated, column], weights[is_rated])
        np.testing.assert_allclose(matrix[:, column], expected.coef_, atol=1e-4)
        np.testing.assert_allclose(bias[column], expected.intercept_, atol=1e-2)


@pytest.mark.parametrize("has_missing_targets", [False, True])
def test_default_penalty_standardizes_with_fewer_and_more_rows_than_inputs(has_missing_targets):
    rng = np.random.default_rng(0)
    rows, targets = rng.normal(50, rng.uniform(1, 9, 50), (80, 50)), rng.normal(size=(80, 3))
    weights, ridge = rng.uniform(0.5, 2, 80), RidgeRegression()
    if has_missing_targets:
        targets[::4, 1] = np.nan
    for stop in (20, 40, 60, 80):
        ridge.add_rows(
            *(torch.tensor(x[stop - 20 : stop]).float() for x in (rows, targets, weights))
        )
        matrix, bias = ridge.solve(5)
        for column, is_rated in enumerate(np.isfinite(targets[:stop]).T):
            x, y, w = (array[:stop][is_rated] for array in (rows, targets[:, column], weights))
            scaler = StandardScaler().fit(x, sample_weight=w)
            expected = Ridge(5).fit(scaler.transform(x), y, w).predict(scaler.transform(rows))
            actual = torch.tensor(rows).float() @ matrix[:, column] + bias[column]
            np.testing.assert_allclose(actual, expected, atol=1e-3)

"""The planner prices a mixture of experts by the bytes that its rows select."""

import model_factories
import numpy as np
import pytest

from forerun.backends.base import DeviceCapacity
from forerun.backends.experts import ExpertUsage, Routing
from forerun.speculation.cost_model import MeasuredCostModel


def test_estimated_bytes_match_those_measured_on_granite():
    usage = ExpertUsage().add_layer(32_000, Routing(expert_count=32, active_count=8))
    extra_bytes = usage.estimate_extra_bytes(np.array([1, 2, 3, 4, 6, 8, 12]))
    measured_ratios = [1, 1.56, 1.96, 2.26, 2.66, 2.93, 3.24]
    np.testing.assert_allclose(1 + extra_bytes / usage.active_bytes, measured_ratios, rtol=0.05)


def test_cost_prior_grows_with_the_selected_experts():
    usage = ExpertUsage(total_bytes=4 << 30, active_bytes=1 << 30)
    dense = MeasuredCostModel(usage.active_bytes, DeviceCapacity()).seconds
    sparse = MeasuredCostModel(usage.active_bytes, DeviceCapacity(), usage).seconds
    ratios = (sparse / dense)[[1, 2, 4, 256]]
    np.testing.assert_allclose(ratios, [1, 1.56, 2.26, 1], rtol=0.05)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_model_bytes_count_only_the_experts_of_one_row(backend, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_local_experts": 8}
    model_bytes = []
    for active_count in (2, 5):
        reference = model_factories.create_random_model(
            "mixtral", num_experts_per_tok=active_count, **sizes
        )
        directory = model_factories.save_model(reference, tmp_path / str(active_count))
        model_bytes.append(model_factories.load_bare_model(directory, backend=backend).nbytes)
    expert_bytes = 3 * 128 * 256 * 4
    assert model_bytes[1] - model_bytes[0] == pytest.approx(2 * 3 * expert_bytes, rel=0.02)

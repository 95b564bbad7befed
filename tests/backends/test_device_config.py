"""Device names that torch would reject are refused before any model is loaded."""

import pytest

from forerun.backends.device_config import DeviceConfig


@pytest.mark.parametrize("device", ["gpu", "cpu:", "cuda:", "cpu:00", "cpu:\u0660", "cuda:-1"])
def test_malformed_device_is_rejected(device):
    with pytest.raises(ValueError, match="device must be"):
        DeviceConfig(device=device)


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_cpu_device_is_accepted(device):
    assert DeviceConfig(device=device).torch_device.type == "cpu"

from types import SimpleNamespace

import numpy as np
import torch

from forerun.training.linalg import run_linalg


def test_mps_matrices_are_decomposed_on_the_cpu(monkeypatch):
    """The stand-in for an MPS tensor supports only the copy to the CPU."""
    matrix = torch.tensor([[2.0, 1.0], [1.0, 3.0]])
    mps_matrix = SimpleNamespace(device=torch.device("mps"), cpu=lambda: matrix)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: (tensor, device.type))
    (eigenvalues, device_type), _ = run_linalg(torch.linalg.eigh, mps_matrix)
    np.testing.assert_allclose(eigenvalues, np.linalg.eigvalsh(matrix.numpy()), rtol=1e-6)
    solution, solution_device_type = run_linalg(torch.linalg.solve, mps_matrix, mps_matrix)
    np.testing.assert_allclose(solution, np.eye(2), atol=1e-6)
    assert device_type == solution_device_type == "mps"

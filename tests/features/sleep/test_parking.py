import torch

from vllm_gaudi.features.sleep.parking import Parked


def test_a_tensor_that_comes_before_its_view_is_kept(device):
    whole = torch.arange(6.0).to(device.type)
    view = whole[2:4]
    parked = Parked([whole, view], keep=True)
    assert whole.numel() == view.numel() == 0
    parked.restore()
    assert (whole.tolist(), view.tolist()) == ([0, 1, 2, 3, 4, 5], [2, 3])

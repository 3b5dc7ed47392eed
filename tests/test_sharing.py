"""Processes that share a GPU. A stand-in answers for the device; the locks are real."""

from types import SimpleNamespace

import pytest
import torch

from qkernels.bench import sharing

fcntl = pytest.importorskip("fcntl")


def test_others_may_prepare_alongside_but_not_during_a_timing(tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    gpu = torch.device("cuda:99")

    def another_can(mode):
        with (tmp_path / "gpu-a.lock").open() as file:
            try:
                fcntl.flock(file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def others():
        return another_can(fcntl.LOCK_SH), another_can(fcntl.LOCK_EX)

    with sharing.using(gpu, alone=False):
        assert others() == (True, False)
        with sharing.using(gpu, alone=True):
            assert others() == (False, False)
        assert others() == (True, False)
    with pytest.raises(KeyError), sharing.using(gpu, alone=True):
        raise KeyError
    assert others() == (True, True)

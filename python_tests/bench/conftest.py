import pytest

from vqcore.bench import machine, timing


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """These tests look at what is run and reported, never at how long it takes."""
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 0)
    monkeypatch.setattr(timing, "BLAS_OVERRIDES", ())  # which would ask for a new process
    monkeypatch.setattr(machine, "SPIN_STEPS", 1000)
    monkeypatch.setattr(machine, "STREAM_BYTES", 1 << 16)

"""The example's network learns, as it does on XLA's own operations."""

import pytest

pytest.importorskip("equinox")


@pytest.mark.slow
def test_the_losses_fall_together(device):
    from examples import train_jax

    assert train_jax.main(["--steps", "30", "--batch", "16"]) == 0

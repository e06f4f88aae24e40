"""The robot recipe in examples/."""

import numpy as np
import pytest

from examples import policy
from examples.reaching import CAMERA, draw_demonstrations
from examples.resume import crash_at
from tests.helpers.support import IN_PROCESS


def losses_without_ray(root):
    network, optimizer = policy.make_learner()
    loader = policy.make_loader(root, readers=IN_PROCESS)
    losses = []
    for _ in range(policy.EPOCHS):
        for batch in loader:
            loss = policy.loss_of(network(batch[CAMERA], batch["observation.state"]), batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses


@pytest.mark.slow
def test_a_policy_learns_through_a_restart_as_it_does_without(cluster, tmp_path):
    root = draw_demonstrations(tmp_path / "robot", 16)
    # Ray Train takes a checkpoint in the background, so only the one before the last is certain.
    final = policy.fit(policy.make_loader(root), str(tmp_path), 1, crash_at(25))
    assert final["was_restarted"]
    np.testing.assert_allclose(final["losses"], losses_without_ray(root), rtol=1e-3)
    assert np.mean(final["losses"][-5:]) < final["losses"][0] / 10

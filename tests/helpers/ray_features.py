"""What older releases of Ray lack."""

import pytest
from ray.train import ScalingConfig

NEEDS_ELASTIC_TRAINING = pytest.mark.skipif(
    not hasattr(ScalingConfig, "elastic_resize_monitor_interval_s"),
    reason="Ray Train has no elastic runs.",
)

"""What older releases of torchvision lack, for the tests that compare raydl with it."""

import pytest
from torchvision import tv_tensors

HAS_KEYPOINTS = hasattr(tv_tensors, "KeyPoints")
NEEDS_KEYPOINTS = pytest.mark.skipif(not HAS_KEYPOINTS, reason="torchvision has no KeyPoints.")

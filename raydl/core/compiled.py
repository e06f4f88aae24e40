"""Says whether raydl has its compiled code, which an installation without a compiler lacks."""

import importlib.util

IS_BUILT = importlib.util.find_spec("raydl._native") is not None

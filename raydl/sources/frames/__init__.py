"""Every frame of some videos. Only `data` needs PyAV, so it is imported on first use."""

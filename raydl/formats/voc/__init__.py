"""Object detection data in the layout of Pascal VOC."""

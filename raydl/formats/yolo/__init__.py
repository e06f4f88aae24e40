"""Object detection data in the layout of Ultralytics YOLO."""

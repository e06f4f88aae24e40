"""The 3D scene that cameras look at: its boxes, points and extrinsics, as bound fields."""

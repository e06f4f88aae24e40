"""`LeRobot`: rows of Parquet files, joined with the frames of videos."""

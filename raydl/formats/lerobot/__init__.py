"""The folders of LeRobot: their metadata, statistics and depth videos."""

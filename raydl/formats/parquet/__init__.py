"""Parquet files and Hive partitions."""

"""Reads and writes logs of decisions: TFRecords, CSV and Parquet tables, and Minari datasets."""

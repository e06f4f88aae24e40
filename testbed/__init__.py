"""What the tests and the benchmarks both need: files in every format, an S3 server, and kills."""

"""What a consumer counts, and how it is reported."""

"""What every layer shares: trees, schemas, columns, hashing and argument checks."""

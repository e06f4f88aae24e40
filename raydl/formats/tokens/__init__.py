"""Binary files of token IDs."""

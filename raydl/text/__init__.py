"""Tokenizers and chat templates, without Transformers: importing it costs a reader seconds."""

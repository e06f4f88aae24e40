"""The kinds of stream. Each opens a lane at a cursor; `Mix` and `Pack` open those of others."""

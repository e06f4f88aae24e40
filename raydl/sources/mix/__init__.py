"""`Mix` draws rows from several sources in fixed shares."""

"""From a ticket to a batch, in one process and without Ray."""

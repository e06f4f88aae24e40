"""`Pack` joins documents into rows of one length."""

"""`Iterable` makes a stream of a torch or Hugging Face iterable dataset."""

"""A stream is read in order, in lanes. Each lane is a chain of stages that resumes at a cursor."""

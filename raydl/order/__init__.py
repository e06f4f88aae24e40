"""Turns a position in the run into the rows that a rank gets, and saves that position.

`base.py` has the interface. For indexed data, a step goes through these modules in turn:

    schedule.py    a sampler gives the indices of global batches
    plan.py        they are checked, and a short one may be dropped
    planner.py     the coordinator caches them, and cuts out each rank's `Slice`
    indexed.py     the shard asks its readers for those `StepRows`, and the readers read them

Streams implement the same interface in `raydl.streams`.
"""

"""Data parallelism inside one program.

A thread takes its own rows of the batch through a whole run of ops, forward and back, and meets
the others only where rows mix. `splits` finds the batch axis of each value, `levels` and `regions`
group the ops between two barriers, and `lowering` makes each group a stage with a task per shard.
"""

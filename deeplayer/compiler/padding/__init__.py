"""One plan for a whole bucket of batch sizes or lengths.

`history` decides which axes vary. `samples` traces the function at several sizes of the bucket,
`rewriter` and `rules` make the largest trace valid for the smaller sizes, and `plans` runs it.
"""

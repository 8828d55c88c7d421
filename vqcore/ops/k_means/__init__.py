"""k-means as named steps (seed, assign, update, refill), for rows wherever they are.

Each step is a kernel run on this rank's rows, a block at a time, and then a reduction over the
ranks. Every option is built from those steps once, here. A plain problem in memory takes steps that
never come back to Python. One loop runs either kind: csrc/common/k_means/lloyd.h.
"""

"""Compiles functions once for all buckets, and launches them with little host time.

A region remembers the launch that Dynamo made for each set of shapes. It repeats that while the arguments have the same
dtypes and strides, and a *watch* holds. The watch follows every source that Dynamo guards, once, and afterwards
compares only the versions of the dicts on the way. If anything has changed, the call goes through Dynamo. A function
with a graph break or a side effect always does, and the log says so.
"""

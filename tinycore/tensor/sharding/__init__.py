"""Turns a graph on several devices into a graph for each, and the transfers between them.

`layouts` decides where each node lies, `partition` rewrites the graph, `collectives` moves data
within it, and `rounds` schedules the result.
"""

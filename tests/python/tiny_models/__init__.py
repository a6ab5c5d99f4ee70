"""Tiny models and batches that follow from a seed, shared by the live and the recorded oracle.

Only numpy is needed here.
"""

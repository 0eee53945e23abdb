"""Autotuning: timing the candidate plans for a problem, and storing which was fastest.

A `Choice` names a backend or a rewrite, with its config. The empty choice means the default plan.
"""

"""From the description of a call to the launches that compute it.

Everything here is pure Python over plain values. cuBLASLt's heuristic is reached only through
`builder.Heuristics`, so every decision can be tested with no GPU.
"""

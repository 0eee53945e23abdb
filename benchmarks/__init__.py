"""fuselt's benchmarks. Run one from the top of the repository: ``python -m benchmarks.NAME``.

``host``, ``shapes``, ``pytorch`` and the other benchmarks need a GPU and write JSON; ``report``
turns that JSON into Markdown tables and charts anywhere. Most run without their peers.
"""

"""Plans, the interface through which backends add to one, and the cost model that picks a route."""

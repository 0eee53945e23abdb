"""From a call's arrays to a cached plan, and its launch."""

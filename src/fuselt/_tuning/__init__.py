"""Autotuning: timing the candidates for a problem, and keeping the choices."""

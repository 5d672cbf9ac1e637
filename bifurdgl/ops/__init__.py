"""Differentiable operations on matrices, and the choice of route for a layer."""

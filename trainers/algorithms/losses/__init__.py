"""Losses as plain functions with one value for each token, and the weights that add those up."""

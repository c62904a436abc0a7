"""Recipes, and the two phases of generating a sample: sampling its steps and rendering them."""

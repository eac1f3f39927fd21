"""Bundles side by side: paired differences, grids of builds, and the page."""

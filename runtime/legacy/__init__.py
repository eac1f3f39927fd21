"""What only the bundles of releases 0.1.0 and 0.2.0 need: they keep a sequence's first tokens out of the graphs."""

"""One HTML page about a bundle, which needs no network and runs no script."""

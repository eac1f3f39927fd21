"""What a bundle is: its manifest, the ports of its graphs, and how their values are stored."""

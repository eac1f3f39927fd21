"""The commands parse flags, call `sparkport.api`, and print what it returns. Their files mirror its files."""

# Importing a file registers its commands.
from sparkport.commands import making, packaging, recording, generating, serving
from sparkport.commands import inspecting, estimating, scoring, comparing, debugging, gating, reporting, devices
from sparkport.commands.app import app

__all__ = ["app"]

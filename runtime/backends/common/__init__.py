"""The code that several back ends share."""

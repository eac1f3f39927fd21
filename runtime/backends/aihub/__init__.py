"""A hosted device on Qualcomm AI Hub."""

"""The process that holds the QNN library, here or on a device, and the way to call it."""

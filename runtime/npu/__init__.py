"""The chips, and Qualcomm's compiler: context binaries and estimates."""

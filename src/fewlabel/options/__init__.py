"""Each command's options, declared once. The command line and the Python functions come from here.

Nothing here imports PyTorch or NumPy, so that help and refusals are quick.
"""

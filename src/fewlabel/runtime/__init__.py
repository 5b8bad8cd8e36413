"""The device, the processes, the time budget, atomic files, progress and signals."""

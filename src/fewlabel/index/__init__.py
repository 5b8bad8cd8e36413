"""The first step: from images alone, with no label, to an index of their features."""

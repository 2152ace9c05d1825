"""MXNet 1.x and its ancestors, with the binary operators of BMXNet 1 and 2."""

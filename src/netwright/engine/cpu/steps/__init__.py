"""The steps of a region: a layer, or a fused chain of layers, that records its own launches."""

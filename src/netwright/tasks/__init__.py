"""From a net's outputs to answers and scores."""

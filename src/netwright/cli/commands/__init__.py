"""netwright's own commands, each from its options to its result."""

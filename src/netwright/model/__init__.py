"""A job with its weights: opening, cutting and saving it, and estimating its memory."""

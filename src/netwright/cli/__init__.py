"""The command line: options in, progress and tables out."""

"""The command line. Nothing in here is for import."""

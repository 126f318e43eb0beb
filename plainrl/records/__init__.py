"""Reads run directories, and tells when two runs are the same."""

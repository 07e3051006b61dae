"""Turns the user's folders, tables and image files into plain values."""
